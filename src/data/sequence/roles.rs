//! What each argument of a method is for, going by its name, its type, and what the data has.

use crate::data::binding::Binding;
use crate::data::callee::Callee;
use crate::data::column::{Column, is_float, is_signed_integer};
use crate::error::{Error, Result};
use crate::libtorch::{Argument, Signature, Type};

/// The data's own mask, which tells where a row of tokens ends.
pub(super) const DATA_MASK: &str = "attention_mask";

const STATE_WORDS: &str = "past cache caches kv kvs state states hidden mem mems memory buffer \
    buf carry prev h c hx cx hc hn cn k v key keys value values";
/// Unlike `key` or `memory`, no plain attention has these.
const SURE_STATE_WORDS: &str = "past cache caches kv kvs state mems h hx";
const DECODER_WORDS: &str = "decoder dec tgt target targets";
const ENCODED_WORDS: &str = "encoder enc encoded cross memory context source src audio xa";
const POSITION_WORDS: &str = "pos position positions";
const OFFSET_WORDS: &str = "offset start len length step";

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Role {
    /// The data gives it, as this argument of [`Wiring::data`].
    Data(usize),
    /// The tokens that are new in this call.
    Tokens,
    /// Ones for the tokens so far.
    Mask,
    /// The place of each new token.
    Positions,
    /// The number of tokens before this call.
    Offset,
    /// The call before gives it.
    State,
    /// The encoder's result, or this item of that.
    Encoded(Option<usize>),
}

/// What a dataset offers.
#[derive(Clone, Copy)]
pub(in crate::data) enum Given<'a> {
    Text,
    Columns(&'a [Column]),
}

#[derive(Clone)]
pub(in crate::data) struct Wiring {
    pub(super) method: Signature,
    /// One for each of its arguments.
    pub(super) roles: Vec<Role>,
    pub(super) encoder: Option<Signature>,
    /// The arguments that the data gives, those of any encoder first.
    pub data: Signature,
    /// Whether the tokens are an answer to the data, and not the data itself.
    pub(super) is_decoder: bool,
    /// Which argument of `data` has the tokens, or may have them.
    pub(super) token_source: Option<usize>,
}

/// `past_key_0` and `h0` have the words `past`, `key` and `h`.
fn has_word(name: &str, words: &str) -> bool {
    let name = name.to_lowercase();
    let mut own = name.split(|c: char| !c.is_ascii_alphabetic());
    own.any(|word| words.split_whitespace().any(|known| known == word))
}

pub(super) fn is_tensor(ty: &Type) -> bool {
    *ty == Type::Tensor || *ty == Type::optional(Type::Tensor)
}

fn is_required(argument: &Argument) -> bool {
    argument.default.is_none() && !matches!(argument.ty, Type::Optional(_))
}

/// Whether its name says that it is state.
pub(super) fn sounds_like_state(argument: &Argument) -> bool {
    argument.ty.holds_tensors()
        && has_word(&argument.name, STATE_WORDS)
        && !has_word(&argument.name, "mask ids position embeds")
}

/// Whether the method looks like one step of a sequence, whatever its data is.
pub(crate) fn has_state_argument(method: &Signature) -> bool {
    let is_state = |argument: &Argument| {
        sounds_like_state(argument) && has_word(&argument.name, SURE_STATE_WORDS)
    };
    method.result != Type::Tensor && method.arguments.iter().skip(1).any(is_state)
}

/// The method that decodes, if there is also one that encodes.
pub(crate) fn decoder_method(methods: &[Signature]) -> Option<&Signature> {
    let decoder = methods.iter().find(|method| method.name.contains("decod"))?;
    encoder_of(methods, decoder).map(|_| decoder)
}

pub(crate) fn encoder_of<'a>(
    methods: &'a [Signature],
    decoder: &Signature,
) -> Option<&'a Signature> {
    methods.iter().find(|method| method.name.contains("encod") && method.name != decoder.name)
}

/// Whether it holds the decoder's tokens, in a method that also takes the encoder's input.
fn is_decoder_tokens(argument: &Argument) -> bool {
    is_tensor(&argument.ty)
        && has_word(&argument.name, DECODER_WORDS)
        && !has_word(&argument.name, "mask embeds pos position positions")
        && !sounds_like_state(argument)
        && (is_required(argument) || has_word(&argument.name, "ids"))
}

impl Wiring {
    /// Nothing if each sample is one call that the data gives in full.
    pub fn find(callee: &Callee, given: Given) -> Result<Option<Self>> {
        let arguments = &callee.signature.arguments;
        let lacks = |at: usize| match given {
            Given::Text => true,
            Given::Columns(columns) => !Binding::is_given(&arguments[at], at, columns),
        };
        let is_complete = match given {
            Given::Text => false,
            Given::Columns(columns) => Binding::all(callee.signature, columns).is_ok(),
        };
        let (encoder, encoded) = encoder_and_its_readers(callee, &lacks).unzip();
        let encoder = encoder.filter(|_| !is_complete);
        let encoded = encoded.filter(|_| !is_complete).unwrap_or_default();
        let is_encoded = |at: usize| encoded.iter().find(|(reader, _)| *reader == at);

        let is_state = |at: &usize| {
            let argument = &arguments[*at];
            let is_named = callee.sequence.state.iter().any(|spec| spec.root() == argument.name);
            let is_likely = match given {
                _ if *at == 0 || callee.signature.result == Type::Tensor => false,
                Given::Text if !is_required(argument) && callee.will_train => false,
                Given::Text => sounds_like_state(argument) || holds_no_tokens(callee, argument),
                // Rows that the model takes without a state need not follow each other.
                Given::Columns(_) => {
                    is_required(argument) && argument.ty.holds_tensors() && !is_complete
                }
            };
            // An encoder's output that is optional is computed within the call.
            let is_idle = !is_required(argument) && has_word(&argument.name, "encoder enc cross");
            is_named || is_likely && lacks(*at) && is_encoded(*at).is_none() && !is_idle
        };
        let candidates: Vec<usize> = (0..arguments.len()).filter(is_state).collect();
        let first_tensor = (0..arguments.len())
            .find(|at| is_tensor(&arguments[*at].ty) && is_encoded(*at).is_none());
        let decoder_tokens = (0..arguments.len())
            .find(|at| is_decoder_tokens(&arguments[*at]) && (encoder.is_some() || *at > 0))
            .filter(|at| !is_complete && lacks(*at) || !candidates.is_empty())
            .or(first_tensor.filter(|_| encoder.is_some()))
            .filter(|at| !is_exported_as_floats(callee, &arguments[*at]));
        if decoder_tokens.is_none() && (candidates.is_empty() || encoder.is_some()) {
            return Ok(None);
        }
        let tokens =
            decoder_tokens.or(first_tensor.filter(|_| given.starts_with_tokens(arguments)));

        let mut data = encoder.map_or(Vec::new(), |encoder| encoder.arguments.clone());
        let is_decoder = decoder_tokens.is_some();
        let mut roles = Vec::new();
        for (at, argument) in arguments.iter().enumerate() {
            let counter =
                tokens.and_then(|_| counter_role(argument, is_decoder, encoder, arguments));
            roles.push(match (is_encoded(at), counter) {
                _ if tokens == Some(at) => Role::Tokens,
                (Some((_, item)), _) if !candidates.contains(&at) => Role::Encoded(*item),
                (_, Some(role)) => role,
                _ if candidates.contains(&at) => Role::State,
                _ => Role::Data(place_among(&mut data, argument)),
            });
        }
        if !is_decoder && !roles.contains(&Role::State) {
            return Ok(None);
        }
        let token_source = match (tokens.map(|at| &arguments[at]), given) {
            (Some(argument), _) if !is_decoder => {
                let source = place_among(&mut data, argument);
                data.push(Argument::required(DATA_MASK, Type::optional(Type::Tensor)));
                Some(source)
            }
            (Some(argument), Given::Columns(columns))
                if columns.iter().any(|column| column.name == argument.name)
                    && data.iter().all(|known| known.name != argument.name) =>
            {
                Some(place_among(&mut data, argument))
            }
            _ => None,
        };
        if !is_decoder && token_source.is_none() && data.iter().all(|a| !a.ty.holds_tensors()) {
            return Err(Error::Config("--state leaves no argument for the data".to_owned()));
        }
        let data = Signature { arguments: data, ..callee.signature.clone() };
        let method = callee.signature.clone();
        Ok(Some(Self { method, roles, encoder: encoder.cloned(), data, is_decoder, token_source }))
    }

    /// Whether it takes the data's samples one after another, and no tokens.
    pub(super) fn is_stream(&self) -> bool {
        !self.roles.contains(&Role::Tokens)
    }

    pub(super) fn arguments_for(&self, role: Role) -> impl Iterator<Item = (usize, &Argument)> {
        let all = self.method.arguments.iter().enumerate();
        all.filter(move |(at, _)| self.roles[*at] == role)
    }

    /// Whether the model can run without any of its state.
    pub fn is_optional(&self) -> bool {
        !self.is_decoder && self.arguments_for(Role::State).all(|(_, state)| !is_required(state))
    }
}

impl Given<'_> {
    fn starts_with_tokens(self, arguments: &[Argument]) -> bool {
        let Self::Columns(columns) = self else { return true };
        let named = columns.iter().find(|column| column.name == arguments[0].name);
        let first = named.or_else(|| columns.iter().find(|column| column.is_input()));
        first.is_some_and(|column| is_signed_integer(column.kind) && column.shape.len() == 2)
    }
}

fn is_exported_as_floats(callee: &Callee, argument: &Argument) -> bool {
    let mut examples = callee.examples.iter();
    examples.any(|input| input.name.as_ref() == Some(&argument.name) && is_float(input.kind))
}

/// Whether a tokenizer cannot give it.
fn holds_no_tokens(callee: &Callee, argument: &Argument) -> bool {
    let is_container = matches!(argument.ty, Type::List(_) | Type::Tuple { .. });
    is_required(argument)
        && (is_container && argument.ty.holds_tensors() || is_exported_as_floats(callee, argument))
        && !has_word(&argument.name, "mask")
}

/// The place of an argument of this name, which is added if there is none. A decoder's
/// `encoder_attention_mask` is its encoder's `attention_mask`.
fn place_among(data: &mut Vec<Argument>, argument: &Argument) -> usize {
    let short = argument.name.strip_prefix("encoder_");
    let known = data.iter().position(|a| a.name == argument.name || Some(&a.name[..]) == short);
    known.unwrap_or_else(|| {
        data.push(argument.clone());
        data.len() - 1
    })
}

/// The role of an argument that follows from how many tokens there have been.
fn counter_role(
    argument: &Argument,
    is_decoder: bool,
    encoder: Option<&Signature>,
    all: &[Argument],
) -> Option<Role> {
    let has = |words| has_word(&argument.name, words);
    let is_named = |other: &Argument, prefix| other.name == format!("{prefix}{}", argument.name);
    let is_about_source = match encoder {
        _ if !is_decoder || has(DECODER_WORDS) || has("cache past") => false,
        None => true,
        Some(encoder) => {
            has(ENCODED_WORDS)
                || encoder.arguments.iter().any(|other| is_named(other, ""))
                    && !all.iter().any(|other| is_named(other, "encoder_"))
        }
    };
    let is_open_number = argument.ty == Type::Int && argument.default.is_none();
    match () {
        () if is_about_source => None,
        () if argument.ty == Type::Int && has("offset pos position") => Some(Role::Offset),
        () if is_open_number && has(OFFSET_WORDS) => Some(Role::Offset),
        () if !is_tensor(&argument.ty) => None,
        () if has("mask") => Some(Role::Mask),
        () if has(OFFSET_WORDS) => Some(Role::Offset),
        () => has(POSITION_WORDS).then_some(Role::Positions),
    }
}

/// Each place among the arguments comes with the item of the result that goes there.
type Readers = Vec<(usize, Option<usize>)>;

/// The method whose result gives arguments that the data `lacks`.
fn encoder_and_its_readers<'a>(
    callee: &Callee<'a>,
    lacks: &dyn Fn(usize) -> bool,
) -> Option<(&'a Signature, Readers)> {
    let encoder = encoder_of(&callee.module.signatures, callee.signature)?;
    let arguments = &callee.signature.arguments;
    let is_decoder = callee.signature.name.contains("decod");
    let is_named = |at: &usize| has_word(&arguments[*at].name, ENCODED_WORDS);
    let mut open: Vec<usize> = (0..arguments.len()).filter(|at| lacks(*at)).collect();
    open.retain(|at| {
        let argument = &arguments[*at];
        is_required(argument)
            && encoder.arguments.iter().all(|own| own.name != argument.name)
            && !has_word(&argument.name, "mask ids tokens pos position positions")
            && (is_named(at) || is_decoder && *at > 0)
    });
    open.sort_by_key(|at| (!is_named(at), sounds_like_state(&arguments[*at])));
    let mut take = |ty: &Type| {
        let place = open.iter().position(|at| arguments[*at].ty == *ty)?;
        Some(open.remove(place))
    };
    let readers: Readers = match (take(&encoder.result), &encoder.result) {
        (Some(at), _) => vec![(at, None)],
        (None, Type::Tuple { items, .. }) => {
            let items = items.iter().enumerate();
            items.filter_map(|(item, ty)| Some((take(ty)?, Some(item)))).collect()
        }
        (None, _) => Vec::new(),
    };
    (!readers.is_empty()).then_some((encoder, readers))
}
