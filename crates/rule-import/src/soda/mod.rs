//! Soda's two languages: SodaCL of Soda 3, and the contracts of Soda 4.

pub mod contract;
mod metric_check;
pub mod sodacl;
mod table_names;
mod validity;

pub use self::metric_check::translate_metric;
