//! What receipts take on disk, and who is refused when little is left.
