//! Users' own rules and classifiers.

use std::sync::Arc;

use gpu_classify::Classifier;
use gpu_core::ErrorClassifier;
use gpu_core::classify::{Class, Failure, Verdict};

use crate::OOM;

const RULES: &str = r#"
version = 1
vendor = "acme"

[words]
caches = ["tile cache", "ray cache"]

[sizes]
requested = ["tiles of {}"]

[[rule]]
name = "cache-full"
class = "device_oom"
any = ["@caches"]
with = ["full", "overflow"]
and = ["slot #"]
near = ["render"]
unless = ["evicting"]
advice = "Use smaller tiles."

[[rule]]
name = "our-self-test"
class = "other"
any = ["self test"]
"#;

fn verdict(classifier: &Classifier, log: &str) -> Verdict {
    classifier.verdict(&Failure::default().with_stderr(log.as_bytes()))
}

#[test]
fn every_condition_of_a_rule_counts() {
    let classifier = Classifier::new().with_rules(RULES).unwrap();
    let found = verdict(&classifier, "render frame\nTileCache full at slot 9, tiles of 4 MiB");
    assert_eq!((found.rule.as_str(), found.vendor.as_deref()), ("cache-full", Some("acme")));
    assert_eq!(
        (found.requested_bytes, found.advice.as_str()),
        (Some(4 << 20), "Use smaller tiles.")
    );
    for log in [
        "render\ntile cache ready at slot 9",
        "render\ntile cache full at slot nine",
        "render\ntile cache full at slot 9, evicting",
        "render\n1\n2\n3\n4\n5\ntile cache full at slot 9",
    ] {
        assert_eq!(verdict(&classifier, log).rule, "unrecognised", "{log}");
    }
    assert_eq!(verdict(&classifier, &format!("self test: {OOM}")).rule, "our-self-test");
}

#[test]
fn a_file_may_have_a_bom_and_windows_line_ends() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, format!("\u{feff}{}", RULES.replace('\n', "\r\n"))).unwrap();
    let classifier = Classifier::new().with_rules_file(&file).unwrap();
    assert_eq!(verdict(&classifier, "self test").rule, "our-self-test");
}

#[test]
fn a_mistake_is_named() {
    for (rules, words) in [
        (RULES.replace("device_oom", "gpu_oom"), "\"gpu_oom\" is not a class"),
        (RULES.replace("unless", "except"), "unknown field `except`"),
        (RULES.replace("@caches", "@cashes"), "\"cache-full\": there is no list @cashes"),
        (RULES.replace(r#"["self test"]"#, "[]"), "at least one phrase"),
        (RULES.replace("our-self-test", ""), "needs a name"),
        (RULES.replace("evicting", "!!"), "no letter or digit"),
        (RULES.replace("of {}", "of"), "needs a {}"),
        (RULES.replace("version = 1", "version = 2"), "version 2"),
        ("#".repeat(300_000), "at most"),
    ] {
        let error = Classifier::new().with_rules(&rules).unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
}

#[test]
fn a_classifier_that_is_not_made_of_rules_is_asked_too() {
    struct Beeps;
    impl ErrorClassifier for Beeps {
        fn classify(&self, failure: &Failure<'_>) -> Option<Verdict> {
            failure.stderr.contains(&7).then(|| Verdict::new(Class::SuspectedOom, "beep", ""))
        }
    }
    let classifier = Classifier::new().with_classifier(Arc::new(Beeps));
    let mut scanner = classifier.scanner();
    scanner.feed(b"\x07\n");
    assert_eq!(scanner.verdict(None).rule, "beep");
    scanner.feed(OOM.as_bytes());
    assert_eq!(scanner.verdict(None).class, Class::DeviceOom);
}
