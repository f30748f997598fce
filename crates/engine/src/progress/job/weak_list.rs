//! Lists of weak references that don't grow with the number of communicators that have come and gone.

/// Adds an `entry`, and drops the dead ones before the list would grow.
///
/// A `Weak` keeps its allocation, and thousands of communicators can come and go between two looks at a list.
pub(super) fn push<T>(list: &mut Vec<T>, entry: T, is_alive: impl Fn(&T) -> bool) {
    if list.len() == list.capacity() {
        list.retain(is_alive);
    }
    list.push(entry);
}
