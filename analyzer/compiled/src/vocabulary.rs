//! Which attributes matter, and why. Python gives every name.

use foldhash::{HashMap, HashMapExt};
use memchr::memmem::Finder;
use pyo3::FromPyObject;

use crate::contract::Field;

/// `Vocabulary` in `engine/decoding.py` describes these.
#[derive(FromPyObject)]
pub struct Names {
    contract: HashMap<String, String>,
    labels: Vec<(String, String)>,
    signs: HashMap<String, Vec<String>>,
    methods: Vec<String>,
    harmless_methods: Vec<String>,
    writing_hosts: Vec<String>,
    urls: Vec<String>,
    name_endings: Vec<String>,
    has_rules: bool,
}

/// What one attribute is to us. It can be several things.
#[derive(Default)]
pub struct Role {
    pub field: Option<Field>,
    /// Its rank among the labels, where the higher wins; and what a finding calls it.
    pub label: Option<(usize, String)>,
    /// With any value but these, it is a sign that Python may want the span.
    pub sign_unless: Option<Vec<String>>,
    pub is_method: bool,
    pub is_url: bool,
    /// Its value may be the name of a tool.
    pub is_name: bool,
}

/// Which attributes a parser keeps.
pub trait Roles {
    /// The number of this attribute's role, if it has one.
    fn look_up(&mut self, key: &str) -> Option<usize>;
}

impl Roles for Vocabulary {
    fn look_up(&mut self, key: &str) -> Option<usize> {
        let known = self.by_key.get(key).copied();
        known.or_else(|| self.may_name_a_tool(key).then_some(0))
    }
}

pub struct Vocabulary {
    /// The first is for any attribute that is kept only because it may name a tool.
    roles: Vec<Role>,
    by_key: HashMap<String, usize>,
    pub harmless_methods: Vec<String>,
    writing_hosts: Vec<Finder<'static>>,
    name_endings: Vec<String>,
    pub has_rules: bool,
}

impl Vocabulary {
    pub fn new(names: Names) -> Self {
        let mut roles: HashMap<String, Role> = HashMap::new();
        for (key, field) in names.contract {
            roles.entry(key).or_default().field = Some(Field::named(&field));
        }
        for (rank, (key, called)) in names.labels.into_iter().enumerate() {
            roles.entry(key).or_default().label = Some((rank, called));
        }
        for (key, values) in names.signs {
            roles.entry(key).or_default().sign_unless = Some(values);
        }
        for key in names.methods {
            roles.entry(key).or_default().is_method = true;
        }
        for key in names.urls {
            roles.entry(key).or_default().is_url = true;
        }
        let finders = names.writing_hosts.iter().map(|host| Finder::new(host).into_owned());
        let mut vocabulary = Self {
            roles: vec![Role { is_name: true, ..Role::default() }],
            by_key: HashMap::new(),
            harmless_methods: names.harmless_methods,
            writing_hosts: finders.collect(),
            name_endings: names.name_endings,
            has_rules: names.has_rules,
        };
        for (key, role) in roles {
            let is_name = vocabulary.may_name_a_tool(&key);
            vocabulary.by_key.insert(key, vocabulary.roles.len());
            vocabulary.roles.push(Role { is_name, ..role });
        }
        vocabulary
    }

    pub fn role(&self, number: usize) -> Option<&Role> {
        self.roles.get(number)
    }

    pub fn mentions_a_writing_host(&self, url: &str) -> bool {
        self.writing_hosts.iter().any(|host| host.find(url.as_bytes()).is_some())
    }

    fn may_name_a_tool(&self, key: &str) -> bool {
        let letters = key.bytes().rev().filter(|each| !b"._".contains(each));
        let letters = letters.map(|each| each.to_ascii_lowercase());
        let ends_in = |end: &String| end.bytes().rev().eq(letters.clone().take(end.len()));
        self.has_rules && self.name_endings.iter().any(ends_in)
    }
}
