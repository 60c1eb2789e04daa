//! Compares what two builds print. The newer may add keys, but may not drop or change any.

use serde_json::Value;

#[derive(Clone, Copy, PartialEq)]
pub enum Compare {
    Values,
    /// For what changes by the second, such as times and usage.
    Types,
}

/// Each place in `old` that `new` lacks or has otherwise.
pub fn losses(place: &str, old: &Value, new: &Value, compare: Compare) -> Vec<String> {
    let mut lost = Vec::new();
    match (old, new) {
        (Value::Object(old), Value::Object(new)) => {
            for (key, old) in old {
                match new.get(key) {
                    Some(new) => lost.extend(losses(&format!("{place}.{key}"), old, new, compare)),
                    None => lost.push(format!("{place}.{key} is gone")),
                }
            }
        }
        (Value::Array(old), Value::Array(new))
            if old.len() == new.len() || compare == Compare::Types && old.len() < new.len() =>
        {
            for (index, (old, new)) in old.iter().zip(new).enumerate() {
                lost.extend(losses(&format!("{place}[{index}]"), old, new, compare));
            }
        }
        (Value::String(_), Value::String(_))
        | (Value::Number(_), Value::Number(_))
        | (Value::Bool(_), Value::Bool(_))
            if compare == Compare::Types => {}
        _ if old == new => {}
        _ => lost.push(format!("{place} was {old}, and is {new}")),
    }
    lost
}

#[track_caller]
pub fn assert_kept(place: &str, old: &Value, new: &Value, compare: Compare) {
    let is_empty = old.is_null() || old.as_array().is_some_and(Vec::is_empty);
    assert!(!is_empty, "{place} has nothing to compare");
    let lost = losses(place, old, new, compare);
    assert!(lost.is_empty(), "{lost:#?}");
}

#[test]
fn a_key_may_be_added_but_not_dropped_or_changed() {
    use serde_json::json;
    let old = json!([{ "id": "a", "pods": [1] }]);
    let lost = |new, compare| losses("", &old, &new, compare).join("; ");
    assert_eq!(lost(json!([{ "id": "a", "pods": [1], "more": 1 }]), Compare::Values), "");
    assert_eq!(lost(json!([{ "id": "b", "pods": [2, 3] }]), Compare::Types), "");
    assert_eq!(lost(json!([{ "pods": [1] }]), Compare::Types), "[0].id is gone");
    assert_eq!(
        lost(json!([{ "id": "a", "pods": [] }]), Compare::Types),
        "[0].pods was [1], and is []"
    );
    assert_eq!(
        lost(json!([{ "id": 1, "pods": [1] }]), Compare::Types),
        "[0].id was \"a\", and is 1"
    );
    assert_eq!(
        lost(json!([{ "id": "a", "pods": [2] }]), Compare::Values),
        "[0].pods[0] was 1, and is 2"
    );
}
