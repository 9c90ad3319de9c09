//! A place in JSON text. It steps over punctuation and plain strings itself, since an export is
//! little else, and leaves escapes, numbers and whatever is skipped to jiter.
//!
//! A function gives `None` where the text is not valid JSON.

use std::borrow::Cow;
use std::ops::Range;

use jiter::Jiter;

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
        let is_next = self.peek() == Some(byte);
        self.at += usize::from(is_next);
        is_next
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
        match (kind == b'"').then(|| self.end_of_plain_string()).flatten() {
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
            // Eight bytes at a time. The lowest bit that is set marks the first byte that matches.
            let word = u64::from_le_bytes(*bytes.get(at..)?.first_chunk()?);
            let each = |byte: u8| u64::from_ne_bytes([byte; 8]);
            let below = |word: u64, limit| word.wrapping_sub(each(limit)) & !word & each(0x80);
            let found =
                below(word ^ each(b'"'), 1) | below(word ^ each(b'\\'), 1) | below(word, b' ');
            if found != 0 {
                at += found.trailing_zeros() as usize / 8;
                return (bytes.get(at) == Some(&b'"')).then_some(at);
            }
            at += 8;
        }
    }
}
