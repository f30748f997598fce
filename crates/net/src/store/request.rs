//! What a client can ask of the store. A request is a frame whose first field is one of these words, and gets one frame back.

/// A key and its value follow. The reply is empty.
pub(super) const SET: &[u8] = b"set";

/// Keys follow. The reply has a field for each, which is a packed list of its one value, or of none.
pub(super) const GET: &[u8] = b"get";

/// A key and a value follow, which are set when this client's connection ends. The reply is empty.
pub(super) const SET_AT_END: &[u8] = b"set at end";
