//! Boxes, and how they overlap.

/// As in COCO's evaluation.
pub(super) const MOST_PER_IMAGE: usize = 100;
/// Non-maximum suppression drops a box that overlaps a surer one of its class by more.
const SUPPRESSED_OVERLAP: f64 = 0.7;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Object {
    /// Left, top, right and bottom.
    pub corners: [f64; 4],
    pub class: i64,
    pub confidence: f64,
}

/// The corners of a box that is given by its centre, its width and its height.
pub(super) fn corners_of([x, y, width, height]: [f64; 4]) -> [f64; 4] {
    [x - width / 2.0, y - height / 2.0, x + width / 2.0, y + height / 2.0]
}

impl Object {
    /// The intersection over the union.
    pub fn overlap(&self, other: &Self) -> f64 {
        let [a, b] = [self.corners, other.corners];
        // Two boxes without an area have no union.
        if a == b {
            return 1.0;
        }
        let area = |[left, top, right, bottom]: [f64; 4]| {
            (right - left).max(0.0) * (bottom - top).max(0.0)
        };
        let shared = area([a[0].max(b[0]), a[1].max(b[1]), a[2].min(b[2]), a[3].min(b[3])]);
        if shared > 0.0 { shared / (area(a) + area(b) - shared) } else { 0.0 }
    }
}

/// The surest first. Those of equal confidence keep their order.
pub(super) fn surest(mut objects: Vec<Object>, most: usize) -> Vec<Object> {
    objects.sort_by(|a, b| b.confidence.total_cmp(&a.confidence));
    objects.truncate(most);
    objects
}

/// Non-maximum suppression within each class, on `objects` that have the surest first.
pub(super) fn without_duplicates(objects: Vec<Object>) -> Vec<Object> {
    let mut kept: Vec<Object> = Vec::new();
    for object in objects {
        let hides = |surer: &Object| {
            surer.class == object.class && surer.overlap(&object) > SUPPRESSED_OVERLAP
        };
        if kept.len() < MOST_PER_IMAGE && !kept.iter().any(hides) {
            kept.push(object);
        }
    }
    kept
}
