//! What a driver sends through the simulated proxy. Each type can be cleared and used again.

use std::fmt;

use super::properties::{Properties, Property};
use crate::classify::attribute::{Attribute, Value};

/// Names and values in order, in one buffer. A name may be repeated.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Fields {
    bytes: Vec<u8>,
    /// Where each name starts, where its value starts, and where that ends.
    bounds: Vec<[usize; 3]>,
}

impl Fields {
    pub fn add(&mut self, name: impl AsRef<[u8]>, value: impl AsRef<[u8]>) {
        let (name, start) = (name.as_ref(), self.bytes.len());
        self.bytes.extend_from_slice(name);
        self.bytes.extend_from_slice(value.as_ref());
        self.bounds.push([start, start + name.len(), self.bytes.len()]);
    }

    pub fn set(&mut self, name: impl AsRef<[u8]>, value: impl AsRef<[u8]>) {
        self.remove(&name);
        self.add(name, value);
    }

    pub fn remove(&mut self, name: impl AsRef<[u8]>) {
        self.bounds.retain(|&[start, middle, _]| self.bytes.get(start..middle) != Some(name.as_ref()));
    }

    pub fn clear(&mut self) {
        self.bytes.clear();
        self.bounds.clear();
    }

    /// Clears it, and keeps room for no more than so many bytes and fields.
    pub(super) fn empty(&mut self, bytes: usize, fields: usize) {
        self.clear();
        self.bytes.shrink_to(bytes);
        self.bounds.shrink_to(fields);
    }

    #[cfg(test)]
    pub(super) fn capacity(&self) -> usize {
        self.bytes.capacity()
    }

    /// The first value.
    pub fn get(&self, name: impl AsRef<[u8]>) -> Option<&[u8]> {
        self.iter().find(|(own, _)| *own == name.as_ref()).map(|(_, value)| value)
    }

    /// The first value, if it is UTF-8.
    pub fn text(&self, name: &str) -> Option<&str> {
        str::from_utf8(self.get(name)?).ok()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        let field = |&[start, middle, end]: &[usize; 3]| self.bytes.get(start..middle).zip(self.bytes.get(middle..end));
        self.bounds.iter().filter_map(field)
    }

    pub(super) fn pairs(&self) -> Vec<(&[u8], &[u8])> {
        self.iter().collect()
    }

    /// Becomes a copy of `other`, in the buffers that it already has.
    pub(super) fn copy(&mut self, other: &Self) {
        self.bytes.clone_from(&other.bytes);
        self.bounds.clone_from(&other.bounds);
    }
}

impl fmt::Debug for Fields {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = String::from_utf8_lossy;
        out.debug_map().entries(self.iter().map(|(name, value)| (text(name), text(value)))).finish()
    }
}

#[derive(Clone, Debug, Default)]
pub struct Request {
    /// Names are in lower case, and include `:method`, `:path` and `:authority`.
    pub headers: Fields,
    pub attributes: Properties,
    pub has_body: bool,
}

impl Request {
    /// `target` is the path with its query.
    pub fn new(method: &str, target: impl AsRef<[u8]>) -> Self {
        Self::default().header(":method", method).header(":path", target)
    }

    pub fn clear(&mut self) {
        self.headers.clear();
        self.attributes.clear();
        self.has_body = false;
    }

    pub fn header(mut self, name: &str, value: impl AsRef<[u8]>) -> Self {
        self.headers.add(name.to_ascii_lowercase(), value);
        self
    }

    /// The client's address, with or without a port.
    pub fn address(mut self, address: &str) -> Self {
        self.attributes.set(Attribute::SourceAddress, address);
        self
    }

    /// An attribute, named as a policy's `property:` names it.
    pub fn property(mut self, name: &str, value: impl Into<Value>) -> Self {
        self.attributes.set(Property::dotted(name), value);
        self
    }

    /// A claim that jwt_authn has stored under `metadata_key`.
    pub fn claim(mut self, metadata_key: &str, name: &str, value: impl Into<Value>) -> Self {
        self.attributes.set(Property::claim(metadata_key, name), value);
        self
    }
}

#[derive(Clone, Debug, Default)]
pub struct Response {
    /// Names are in lower case, and include `:status`.
    pub headers: Fields,
    /// The filter sees them at `Proxy::trailers`.
    pub trailers: Fields,
    /// Attributes to add to the request's. Without `response.code_details`, the upstream sent this.
    pub attributes: Properties,
}

impl Response {
    pub fn new(status: u16) -> Self {
        Self::default().header(":status", itoa::Buffer::new().format(status))
    }

    pub fn clear(&mut self) {
        self.headers.clear();
        self.trailers.clear();
        self.attributes.clear();
    }

    pub fn header(mut self, name: &str, value: impl AsRef<[u8]>) -> Self {
        self.headers.add(name.to_ascii_lowercase(), value);
        self
    }

    /// An attribute, named as a policy's `cost.property` names it.
    pub fn property(mut self, name: &str, value: impl Into<Value>) -> Self {
        self.attributes.set(Property::dotted(name), value);
        self
    }
}
