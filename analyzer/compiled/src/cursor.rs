//! A place in JSON text. It steps over punctuation and strings itself, since an export is little
//! else. jiter decodes escapes, and steps over all the rest.
//!
//! A function gives `None` where the text is not valid JSON.

use std::borrow::Cow;
use std::ops::Range;

use jiter::Jiter;
use wide::u8x16;

pub struct Cursor<'a> {
    text: &'a str,
    pub at: usize,
}

impl<'a> Cursor<'a> {
    pub fn new(input: &'a [u8]) -> Option<Self> {
        Some(Self { text: simdutf8::basic::from_utf8(input).ok()?, at: 0 })
    }

    /// The next byte that is not space. None at the end.
    #[inline(always)]
    pub fn peek(&mut self) -> Option<u8> {
        loop {
            let byte = *self.text.as_bytes().get(self.at)?;
            if byte > b' ' || !matches!(byte, b' ' | b'\n' | b'\r' | b'\t') {
                return Some(byte);
            }
            self.at += 1;
        }
    }

    /// Steps over this byte, if it is the next.
    #[inline(always)]
    pub fn take(&mut self, byte: u8) -> bool {
        if self.text.as_bytes().get(self.at) == Some(&byte) || self.peek() == Some(byte) {
            self.at += 1;
            return true;
        }
        false
    }

    /// After an item of an object or an array that ends with `closer`: whether another follows.
    #[inline(always)]
    pub fn has_more(&mut self, closer: u8) -> Option<bool> {
        if self.take(b',') { Some(true) } else { self.take(closer).then_some(false) }
    }

    /// Steps over this text, if it is the next.
    #[inline(always)]
    pub fn take_text(&mut self, text: &str) -> bool {
        let rest = self.text.as_bytes().get(self.at..).unwrap_or_default();
        let is_next = rest.starts_with(text.as_bytes());
        self.at += if is_next { text.len() } else { 0 };
        is_next
    }

    #[inline(always)]
    pub fn colon(&mut self) -> Option<()> {
        self.take(b':').then_some(())
    }

    /// The next value as it is written, quotes included.
    #[inline(always)]
    pub fn scalar(&mut self) -> Option<&'a [u8]> {
        let (kind, start) = (self.peek()?, self.at);
        let end = || self.end_of_plain_string().or_else(|| self.end_of_escaped_string());
        match (kind == b'"').then(end).flatten() {
            Some(end) => self.at = end + 1,
            None => self.skip()?,
        }
        self.text.as_bytes().get(start..self.at)
    }

    /// The string whose opening quote `peek` has just given.
    #[inline(always)]
    pub fn string(&mut self) -> Option<Cow<'a, str>> {
        let Some(end) = self.end_of_plain_string() else {
            return self.by_jiter(|json| Some(json.known_str().ok()?.to_owned().into()));
        };
        let start = std::mem::replace(&mut self.at, end + 1) + 1;
        self.text.get(start..end).map(Cow::Borrowed)
    }

    pub fn text(&self, range: Range<usize>) -> Option<&'a str> {
        self.text.get(range)
    }

    pub fn skip(&mut self) -> Option<()> {
        self.by_jiter(|json| json.next_skip().ok())
    }

    /// The same, but at once if it is the object in `last`, which is then kept up to date.
    pub fn skip_if_like(&mut self, last: &mut String) -> Option<()> {
        let (is_an_object, start) = (self.peek()? == b'{', self.at);
        if !last.is_empty() && self.take_text(last) {
            return Some(());
        }
        self.skip()?;
        if is_an_object {
            self.text.get(start..self.at)?.clone_into(last);
        }
        Some(())
    }

    #[inline(never)]
    fn by_jiter<T>(&mut self, read: impl FnOnce(&mut Jiter) -> Option<T>) -> Option<T> {
        let mut json = Jiter::new(self.text.as_bytes().get(self.at..)?);
        let value = read(&mut json)?;
        self.at += json.current_index();
        Some(value)
    }

    /// Where its closing quote is. None if an escape, a control character or the last few bytes of
    /// the text come first.
    #[inline(always)]
    fn end_of_plain_string(&self) -> Option<usize> {
        let (bytes, mut at) = (self.text.as_bytes(), self.at + 1);
        loop {
            let [quotes, backslashes, controls] = marks_in(*bytes.get(at..)?.first_chunk()?);
            let first = (quotes | backslashes | controls).trailing_zeros();
            if first < 16 {
                return (quotes >> first & 1 == 1).then_some(at + first as usize);
            }
            at += 16;
        }
    }

    /// The same for one with escapes. A prompt or a tool's JSON has one every few bytes, too many to
    /// stop at each. None also for half of a surrogate pair.
    #[inline(never)]
    fn end_of_escaped_string(&self) -> Option<usize> {
        const ODD: u64 = 0xaaaa_aaaa_aaaa_aaaa;
        let (bytes, mut at, mut first_is_escaped) = (self.text.as_bytes(), self.at + 1, 0);
        loop {
            let (mut quotes, mut backslashes, mut controls) = (0, 0, 0);
            let block: &[u8; 64] = bytes.get(at..)?.first_chunk()?;
            for part in block.as_chunks().0.iter().rev() {
                let marks = marks_in(*part);
                quotes = quotes << 16 | marks[0];
                backslashes = backslashes << 16 | marks[1];
                controls = controls << 16 | marks[2];
            }
            // The subtraction borrows through each run of backslashes. That leaves set every other
            // one of the run from its first, and the byte after a run of odd length.
            let runs = backslashes & !first_is_escaped;
            let alternate = (runs << 1 | ODD).wrapping_sub(runs) ^ ODD;
            let escaped = alternate ^ (backslashes | first_is_escaped);
            first_is_escaped = (alternate & backslashes) >> 63;
            let ends = quotes & !escaped;
            let inside = ends.wrapping_sub(1) & !ends;
            let mut letters = escaped & inside & !(quotes | backslashes);
            while letters != 0 {
                is_an_escape(bytes.get(at + letters.trailing_zeros() as usize..)?).then_some(())?;
                letters &= letters - 1;
            }
            (controls & inside == 0).then_some(())?;
            if ends != 0 {
                return Some(at + ends.trailing_zeros() as usize);
            }
            at += 64;
        }
    }
}

/// A bit for each quote, for each backslash, and for each control character.
#[inline(always)]
fn marks_in(bytes: [u8; 16]) -> [u64; 3] {
    let bytes = u8x16::new(bytes);
    let bits = |alike| bytes.cmp_eq(alike).move_mask() as u64;
    [bits(u8x16::splat(b'"')), bits(u8x16::splat(b'\\')), bits(bytes.min(u8x16::splat(0x1f)))]
}

/// For what follows a backslash.
fn is_an_escape(rest: &[u8]) -> bool {
    match rest {
        [b'b' | b'f' | b'n' | b'r' | b't' | b'/', ..] => true,
        [b'u', b'd' | b'D', b'8'..=b'f', ..] => false,
        [b'u', a, b, c, d, ..] => [a, b, c, d].into_iter().all(u8::is_ascii_hexdigit),
        _ => false,
    }
}
