//! The operator's side of delivery through the fleet. [`pin`] reads the images and names their builds
//! in the specs, and [`ship`] stores them before the plan changes.

mod bases;
mod builder;
mod checks;
mod cost;
mod diff;
mod export;
mod files;
mod origin;
mod pairs;
mod patches;
mod pin;
mod ship;
mod shipper;
#[cfg(test)]
mod tests;
mod uses;
mod work;
mod workshop;

pub(crate) use checks::adopt_checks;
pub use cost::Cost;
pub(crate) use export::ExportFile;
pub(crate) use pin::{PLATFORMS, pin};
pub(crate) use ship::{Shipped, ship};
pub(crate) use uses::{Users, uses};
pub(crate) use work::Shipment;
pub use work::{DeliveryOptions, ImageSource, Shipping};
