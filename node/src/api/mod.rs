//! What users and their tools ask of a node: the requests on its socket, the web page, and the views that both show.

mod handlers;
pub mod views;
pub mod web;

pub use handlers::{Server, Services};
