//! Guessing which attribute of a JSON span comes next.
//!
//! An attribute's *opening* is its text up to its value, such as `{"key":"a","value":{"intValue":`.
//! An export has few of them, mostly in the same order. They are learned from the input, so any
//! spelling will do, and a right guess takes one comparison in place of parsing.

use foldhash::HashMap;

const MOST_KEPT: usize = 1024;
const LONGEST: usize = 256;

#[derive(Clone, Copy)]
pub enum Kind {
    Text,
    Integer,
}

pub struct Opening {
    pub text: String,
    pub role: Option<usize>,
    pub kind: Kind,
    /// The one that followed it last time.
    next: usize,
}

#[derive(Default)]
pub struct Openings {
    known: Vec<Opening>,
    by_text: HashMap<String, usize>,
    last: usize,
}

impl Openings {
    pub fn expected(&self) -> Option<&Opening> {
        self.known.get(self.known.get(self.last)?.next)
    }

    pub fn came_as_expected(&mut self) {
        self.last = self.known.get(self.last).map_or(0, |last| last.next);
    }

    pub fn came_instead(&mut self, text: &str, role: Option<usize>, kind: Kind) {
        let number = match self.by_text.get(text) {
            Some(&number) => number,
            None if self.known.len() >= MOST_KEPT || text.len() > LONGEST => return,
            None => {
                self.by_text.insert(text.into(), self.known.len());
                self.known.push(Opening { text: text.into(), role, kind, next: 0 });
                self.known.len() - 1
            }
        };
        if let Some(last) = self.known.get_mut(self.last) {
            last.next = number;
        }
        self.last = number;
    }
}
