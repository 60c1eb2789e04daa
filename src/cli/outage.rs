//! Tells someone who is watching, once, that NATS was lost and that it is back.

use super::output;
use crate::control::Update;

#[derive(Default)]
pub struct Outage(bool);

impl Outage {
    /// The update's item, if it has one.
    pub fn filter<T>(&mut self, update: Update<T>) -> Option<T> {
        match update {
            Update::Item(item) => return Some(item),
            Update::Lost(error) if !self.0 => {
                self.0 = true;
                output::note(format_args!("note: {error}; trying again"));
            }
            Update::CaughtUp if self.0 => {
                self.0 = false;
                output::note("note: connected again");
            }
            Update::Lost(_) | Update::CaughtUp => {}
        }
        None
    }

    pub fn is_on(&self) -> bool {
        self.0
    }
}
