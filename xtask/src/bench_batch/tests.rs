//! The clock is simulated, so these figures are the same on every machine.

use super::replay::Policy;
use super::replay_all;
use super::scenario::{Order, Suite};

const SCENARIOS: &str = include_str!("scenarios.json");

#[test]
fn adaptive_stays_near_the_oracle() {
    let suite = Suite::parse(SCENARIOS).unwrap();
    let rows = replay_all(&suite, &*gpu_headroom::classifier(), false).unwrap();
    assert_eq!(rows.len(), 30);
    for row in rows.iter().filter(|row| row.policy == Policy::Adaptive) {
        let name = format!("{}, readings: {}", row.scenario, row.readings);
        let (most_time, most_ooms) = match (row.scenario.as_str(), row.order, row.readings) {
            ("aoti_bug", ..) => {
                assert_eq!((row.completed, row.bug_hits, row.class), (false, 1, Some("other")));
                continue;
            }
            ("poison", ..) => (1.15, 40),
            ("slower", ..) => (1.4, 12),
            ("cotenant" | "varlen", _, true) => (1.05, 10),
            ("cotenant", ..) | (_, Order::LongestFirst, _) => (1.15, 40),
            ("varlen", ..) => (1.10, 40),
            (.., true) => (1.05, 2),
            (.., false) => (1.10, 12),
        };
        let ratio = row.time_us as f64 / row.oracle_us.unwrap() as f64;
        assert!(row.completed, "{name}");
        assert!((1.0..=most_time).contains(&ratio), "{name}: {ratio}");
        assert!(row.ooms <= most_ooms, "{name}: {} failed calls", row.ooms);
        assert_eq!(row.skipped, Vec::from_iter((row.scenario == "poison").then_some(23456)));
    }
}

#[test]
fn reads_a_file_as_windows_saves_it() {
    let text = format!("\u{feff}{}\r\n", SCENARIOS.replace('\n', "\r\n"));
    assert_eq!(Suite::parse(&text).unwrap().scenarios.len(), 9);
}

#[test]
fn a_bad_file_is_refused_with_its_cause() {
    for (good, bad, cause) in [
        (r#""version": 1"#, r#""version": 2"#, "version 2"),
        (r#""oom_error": "wrapped_oom""#, r#""oom_error": "typo""#, r#"no "typo""#),
        (r#""items": 12000"#, r#""items": 12000000000"#, "more than 100000000 items"),
        (r#""min": 8"#, r#""min": 8000"#, "min <= max"),
        ("per_batch_sq", "per_batch", "unknown field `per_batch`"),
    ] {
        let error = Suite::parse(&SCENARIOS.replace(good, bad)).err().unwrap();
        assert!(format!("{error:#}").contains(cause), "{error:#}");
    }
}
