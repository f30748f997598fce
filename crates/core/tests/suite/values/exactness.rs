//! A value arrives as it was sent, or gives a `Mismatch`.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::ffi::CString;
use std::fmt::Debug;
use std::net::Ipv4Addr;
use std::time::Duration;

use allcomm::ErrorKind::Mismatch;
use allcomm::Result;
use fastrand::Rng;
use serde::de::{DeserializeOwned, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::{Value, json};

use crate::common::fails;

/// What a rank gets that receives `value` as a `T`.
fn arrives_as<T: Serialize + DeserializeOwned + Send>(
    value: &(impl Serialize + Sync + ?Sized),
) -> Result<T> {
    let outcomes = allcomm::run_threads(2, |world| match world.rank() {
        0 => world.send_value(value, 1, 0).map(|()| None),
        _ => Ok(Some(world.receive_value(0, None).map(|(value, _)| value))),
    });
    outcomes?.pop().flatten().expect("the last rank receives")
}

#[track_caller]
fn survives<T: Serialize + DeserializeOwned + PartialEq + Debug + Send + Sync>(value: T) {
    assert_eq!(arrives_as::<T>(&value).unwrap(), value);
}

#[track_caller]
fn refused<T: Serialize + DeserializeOwned + Send>(value: &(impl Serialize + Sync + ?Sized)) {
    let error = fails(arrives_as::<T>(value), Mismatch, &["rank 0's value can't be decoded"]);
    assert_eq!(error.ranks(), [0]);
}

macro_rules! types {
    ($($item:item)*) => {$(
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
        $item
    )*};
}

types! {
    struct Nothing;
    struct Meters(f64);
    struct Feet(f64);
    struct Position { x: f64, y: f64 }
    struct Velocity { x: f64, y: f64 }

    #[serde(rename = "Position")]
    struct Deeper { x: f64, y: f64, z: Option<f64> }

    enum Tree {
        Leaf,
        Maybe(Option<Option<()>>),
        Integers(i8, u64, i128),
        Named { letter: char, text: String },
        Floats(Vec<f32>),
        List(Vec<Tree>),
        Map(BTreeMap<(u8, bool), Tree>),
        Wrapped(Nothing, Meters, Box<Tree>),
    }

    #[serde(untagged)]
    enum Untagged {
        Narrow(u32),
        Wide(u64),
        Short { x: u8 },
        Long { x: u8, y: u8 },
        Real(f32),
        Precise(f64),
        Text(String),
    }

    #[serde(tag = "kind")]
    enum Tagged {
        Sets { set: HashSet<u16>, map: HashMap<String, Option<Option<u8>>> },
        Inner(Position),
    }

    #[serde(tag = "kind", content = "with")]
    enum Adjacent { Alone, Pair(u8, Tree) }

    struct Flat {
        #[serde(flatten)]
        position: Position,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        notes: Vec<String>,
    }

    struct Forgetful {
        #[serde(skip_deserializing)]
        unread: u8,
        #[serde(default = "one", skip_serializing_if = "is_zero")]
        unsent: u8,
    }
}

fn one() -> u8 {
    1
}

fn is_zero(value: &u8) -> bool {
    *value == 0
}

fn random_tree(random: &mut Rng, depth: usize) -> Tree {
    // Lengths from 255 on have another form.
    let len =
        if depth == 0 { random.choice([0, 3, 254, 255, 256]).unwrap() } else { random.usize(..4) };
    let child = |random: &mut Rng| random_tree(random, depth - 1);
    match random.usize(..if depth == 0 { 5 } else { 8 }) {
        0 => Tree::Leaf,
        1 => Tree::Maybe(random.choice([None, Some(None), Some(Some(()))]).unwrap()),
        2 => Tree::Integers(random.i8(..), random.u64(..), random.i128(..)),
        3 => Tree::Named { letter: random.char(..), text: "x".repeat(len) },
        4 => Tree::Floats((0..len).map(|_| random.f32()).collect()),
        5 => Tree::List((0..len).map(|_| child(random)).collect()),
        6 => Tree::Map((0..len).map(|_| ((random.u8(..), random.bool()), child(random))).collect()),
        _ => Tree::Wrapped(Nothing, Meters(random.f64()), child(random).into()),
    }
}

#[test]
fn any_value_arrives_in_its_own_type() {
    let mut random = Rng::with_seed(3);
    survives(Vec::from_iter((0..2000).map(|index| random_tree(&mut random, index % 5))));
    survives((Some(None::<u8>), Some(()), u128::MAX, Duration::MAX, Ipv4Addr::LOCALHOST));
    survives(vec![Untagged::Narrow(1), Untagged::Wide(1 << 40), Untagged::Text("é".into())]);
    let map = (0..50).map(|key| (key.to_string(), [None, Some(None), Some(Some(1))][key % 3]));
    survives(Tagged::Sets { set: (0..50).collect(), map: map.collect() });
    survives(Tagged::Inner(Position { x: 1.0, y: 2.0 }));
    survives([Adjacent::Alone, Adjacent::Pair(1, Tree::Leaf)]);
    survives(Flat { position: Position { x: 1.0, y: 2.0 }, notes: Vec::new() });
    survives(Forgetful { unread: 0, unsent: 2 });
    survives(json!({"a": [1, -2, 0.5, null], "b": {"c": true, "d": "e"}}));

    let odd = [-0.0, f64::from_bits(0x7ff8_0000_0000_beef), f64::MIN_POSITIVE / 2.0];
    assert_eq!(arrives_as::<[f64; 3]>(&odd[..]).unwrap().map(f64::to_bits), odd.map(f64::to_bits));
}

#[test]
fn another_type_may_hold_the_same_data() {
    assert_eq!(arrives_as::<String>("text").unwrap(), "text");
    assert_eq!(arrives_as::<Vec<f64>>(&[0.5, 1.5][..]).unwrap(), [0.5, 1.5]);
    assert_eq!(arrives_as::<Vec<u8>>(&[1, 2]).unwrap(), [1, 2]);
    assert_eq!(arrives_as::<(String, i64, f64)>(&("a", -3i8, 0.1f32)).unwrap().1, -3);
    assert_eq!(arrives_as::<HashSet<u64>>(&Vec::from_iter(0..99u8)).unwrap().len(), 99);
    assert_eq!(arrives_as::<Vec<Untagged>>(&[Untagged::Narrow(1)]).unwrap(), [Untagged::Narrow(1)]);
    let mixed = (Position { x: 1.0, y: 2.0 }, Some(3u8), [Tree::Leaf, Tree::Floats(vec![0.5])]);
    assert_eq!(arrives_as::<Value>(&mixed).unwrap(), serde_json::to_value(&mixed).unwrap());
}

#[test]
fn a_type_that_would_change_it_is_refused() {
    refused::<([u8; 2], u8)>(&([1, 2, 3], 4));
    refused::<[u8; 2]>(&vec![1u8, 2, 3]);
    refused::<(u8,)>(&(1u8, 2u8));
    refused::<f32>(&1e300);
    refused::<Vec<f32>>(&vec![0.1]);
    refused::<f64>(&u64::MAX);
    refused::<u8>(&256);
    refused::<u32>(&-1);
    refused::<Option<u8>>(&Some(None::<u8>));
    refused::<Option<u8>>(&3u8);
    refused::<u8>(&Some(3u8));
    refused::<Option<u8>>(&());
    refused::<BTreeSet<u8>>(&vec![1u8, 1]);
    refused::<Value>(&f64::NAN);
    refused::<Value>(&Some(None::<u8>));

    let position = Position { x: 1.0, y: 2.0 };
    refused::<Velocity>(&position);
    refused::<Position>(&(1.0, 2.0));
    refused::<BTreeMap<String, f64>>(&position);
    refused::<Deeper>(&position);
    refused::<Position>(&Deeper { x: 1.0, y: 2.0, z: Some(3.0) });
    refused::<Feet>(&Meters(1.0));
    refused::<Vec<Meters>>(&vec![1.0]);
    refused::<f64>(&Meters(1.0));
    refused::<String>(&Tree::Leaf);
}

#[test]
fn so_is_its_own_type_if_that_would() {
    for value in [Untagged::Wide(1), Untagged::Long { x: 1, y: 2 }, Untagged::Precise(1e300)] {
        refused::<Untagged>(&value);
        refused::<Vec<Untagged>>(&[value]);
    }
    refused::<Forgetful>(&Forgetful { unread: 7, unsent: 2 });
    refused::<Forgetful>(&Forgetful { unread: 0, unsent: 0 });
}

types! {
    /// It is written under its own name, and read under that of the type that it is made from.
    #[serde(from = "Position")]
    struct Checked { x: f64, y: f64 }

    #[serde(from = "UncheckedRoot")]
    struct Root(Tree);
    struct UncheckedRoot(Tree);

    enum Level { Low, High }

    /// Each field is written as one of serde's types and read as another, as JSON and CBOR allow.
    struct Handwritten {
        #[serde(serialize_with = "without_some")]
        date: Option<String>,
        #[serde(serialize_with = "as_text")]
        level: Level,
        #[serde(serialize_with = "as_bytes")]
        blob: Vec<u8>,
        #[serde(deserialize_with = "from_optional_meters")]
        lengths: Vec<f64>,
    }

    struct Onion(Option<Box<Onion>>);
}

impl From<Position> for Checked {
    fn from(Position { x, y }: Position) -> Self {
        Self { x, y }
    }
}

impl From<UncheckedRoot> for Root {
    fn from(root: UncheckedRoot) -> Self {
        Self(root.0)
    }
}

fn without_some<S: Serializer>(text: &Option<String>, to: S) -> Result<S::Ok, S::Error> {
    match text {
        Some(text) => to.serialize_str(text),
        None => to.serialize_none(),
    }
}

fn as_text<S: Serializer>(level: &Level, to: S) -> Result<S::Ok, S::Error> {
    to.collect_str(&format_args!("{level:?}"))
}

fn as_bytes<S: Serializer>(bytes: &[u8], to: S) -> Result<S::Ok, S::Error> {
    to.serialize_bytes(bytes)
}

fn from_optional_meters<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<f64>, D::Error> {
    let lengths = Vec::<Option<Meters>>::deserialize(from)?;
    Ok(lengths.into_iter().flatten().map(|length| length.0).collect())
}

#[test]
fn a_type_may_write_one_thing_and_read_another() {
    for date in [None, Some("2001-02-03".into())] {
        survives(Handwritten { date, level: Level::High, blob: vec![3, 1], lengths: vec![0.5] });
    }
    survives(Root(Tree::Floats(vec![0.5])));
}

#[test]
fn a_type_that_is_read_through_another_arrives_from_a_slice() {
    let checked = [Checked { x: 1.0, y: 2.0 }];
    assert_eq!(arrives_as::<Vec<Checked>>(&checked[..]).unwrap(), checked);
}

#[test]
fn bytes_are_a_sequence_of_u8() {
    assert_eq!(arrives_as::<CString>(&vec![3u8, 1]).unwrap().as_bytes(), [3, 1]);
    assert_eq!(arrives_as::<Vec<u8>>(c"ab").unwrap(), b"ab");
    assert_eq!(arrives_as::<Cow<[u8]>>(&b"ab"[..]).unwrap(), &b"ab"[..]);
    refused::<[u8; 1]>(c"ab");
    refused::<BTreeSet<u8>>(c"aa");
}

#[test]
fn what_the_sender_did_not_write_is_never_added() {
    refused::<Level>("Low");
    refused::<Option<Option<u8>>>(&Some(3u8));
    refused::<Vec<Option<u8>>>(&vec![3u8]);
    // Each layer of this type asks for another, and reads nothing.
    refused::<Onion>(&3u8);
    refused::<Vec<Onion>>(&vec![3u8]);
}

/// Two builds of one program may differ like this.
#[test]
fn a_type_of_the_same_name_may_not_round() {
    let sent = {
        types! { struct Samples(Vec<f64>); }
        Samples(vec![1e300])
    };
    {
        types! { struct Samples(Vec<f32>); }
        assert_eq!(std::any::type_name::<Samples>(), std::any::type_name_of_val(&sent));
        refused::<Samples>(&sent);
    }
}

/// Reads a sequence with a visitor of its own, which gives the same type as serde's but other numbers.
fn doubled<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<u32>, D::Error> {
    struct Doubler;

    impl<'de> Visitor<'de> for Doubler {
        type Value = Vec<u32>;

        fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
            f.write_str("halves")
        }

        fn visit_seq<A: SeqAccess<'de>>(self, mut halves: A) -> Result<Vec<u32>, A::Error> {
            let mut wholes = Vec::new();
            while let Some(half) = halves.next_element::<u32>()? {
                wholes.push(2 * half);
            }
            Ok(wholes)
        }
    }

    deserializer.deserialize_seq(Doubler)
}

fn halved<S: Serializer>(wholes: &[u32], serializer: S) -> Result<S::Ok, S::Error> {
    Vec::from_iter(wholes.iter().map(|whole| whole / 2)).serialize(serializer)
}

types! {
    struct Evens(#[serde(serialize_with = "halved", deserialize_with = "doubled")] Vec<u32>);
}

#[test]
fn only_serdes_own_vectors_of_the_type_sent_are_copied_whole() {
    survives(Evens(vec![2, 4, 600]));
    survives((vec![i128::MIN, 1], vec![-1i8; 300], Vec::<f32>::new(), Box::<[u16]>::from([7])));
    let odd_nan = f64::from_bits(0xfff0_0000_0000_0123);
    assert_eq!(arrives_as::<Vec<f64>>(&vec![odd_nan]).unwrap()[0].to_bits(), odd_nan.to_bits());
    assert_eq!(arrives_as::<Vec<u64>>(&vec![1i64, 2]).unwrap(), [1, 2]);
    refused::<Vec<u64>>(&vec![1i64, -2]);
}
