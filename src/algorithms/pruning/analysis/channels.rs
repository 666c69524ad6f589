//! Symbolic channels: which are tied, and which must stay.

use super::Channel;
use petgraph::unionfind::UnionFind;
use std::collections::HashMap;
use std::rc::Rc;

#[derive(Default)]
pub(super) struct Channels {
    ties: UnionFind<Channel>,
    /// In the order found.
    blocked: Vec<(Channel, Rc<str>)>,
}

impl Channels {
    pub fn fresh(&mut self, count: usize) -> Vec<Channel> {
        (0..count).map(|_| self.ties.new_set()).collect()
    }

    /// Ties each channel to the one at its position in the other list.
    pub fn tie(&mut self, left: &[Channel], right: &[Channel]) {
        for (left, right) in left.iter().zip(right) {
            self.ties.union(*left, *right);
        }
    }

    pub fn block(&mut self, channels: &[Channel], reason: String) {
        let reason: Rc<str> = reason.into();
        self.blocked.extend(channels.iter().map(|channel| (*channel, reason.clone())));
    }

    /// The one number for each channel and all tied to it, and the first reason that blocks it.
    pub fn resolve(self) -> (Vec<Channel>, HashMap<Channel, Rc<str>>) {
        let representatives = self.ties.into_labeling();
        let reasons = self
            .blocked
            .into_iter()
            .rev()
            .map(|(channel, reason)| (representatives[channel], reason));
        let reasons = reasons.collect();
        (representatives, reasons)
    }
}
