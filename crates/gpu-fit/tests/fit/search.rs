use gpu_core::Error;
use gpu_fit::{Answer, Card, Recording, Search, largest_batch};

use crate::{GIB, MIB, holding};

fn card() -> Card {
    Card::named("L40S").unwrap()
}

fn search(asked: Option<u32>, script: impl Fn(u64) -> Recording) -> Search {
    largest_batch(card(), asked, |batch| Ok(script(batch.into()))).unwrap()
}

#[test]
fn the_largest_batch_fits_and_a_little_more_does_not() {
    type Need = fn(u64) -> u64;
    let needs: [(Need, usize); 6] = [
        (|batch| GIB + batch * 700 * MIB, 4),
        (|batch| 30 * GIB + batch * 6 * GIB, 4),
        (|batch| GIB + batch * 3 * MIB, 6),
        // The optimizer's step is the peak until the activations pass it.
        (|batch| (40 * GIB).max(30 * GIB + batch * 100 * MIB), 8),
        (|batch| GIB + batch * batch * MIB, 9),
        (|batch| GIB + batch * 90 * MIB + batch % 7 * 200 * MIB, 9),
    ];
    for (case, (need, most_runs)) in needs.into_iter().enumerate() {
        let script = |batch| holding(&[need(batch), batch]);
        let found = search(None, script);
        let fits = |batch| Answer::new(&script(batch), Some(card())).fits.unwrap();
        let largest = u64::from(found.largest_batch);
        assert!(fits(largest) && !fits(largest + largest / 20 + 1), "{case}: {largest}");
        assert!(found.runs <= most_runs, "{case}: {} runs", found.runs);
        assert!(found.roomy_batch <= found.largest_batch && found.batch == found.largest_batch);
    }
}

#[test]
fn the_answer_is_for_the_batch_that_was_asked_about() {
    let found = search(Some(500), |batch| holding(&[batch * GIB]));
    assert_eq!((found.batch, found.answer.fits, found.largest_batch), (500, Some(false), 44));
}

#[test]
fn when_nothing_fits_the_answer_is_for_one() {
    let found = search(None, |batch| holding(&[50 * GIB, batch * MIB]));
    assert_eq!((found.largest_batch, found.batch, found.runs), (0, 1, 2));
    assert_eq!(found.answer.smallest_card, Some("H100"));
}

#[test]
fn a_batch_larger_than_the_data_ends_the_search() {
    let found = search(None, |batch| holding(&[batch.min(50) * MIB]));
    assert!(found.stopped_by.unwrap().contains("allocates the same") && found.runs == 3);

    let dropping_the_last = |batch| match batch {
        ..=50 => holding(&[GIB, batch * MIB]),
        _ => Recording { passes: 0, ..holding(&[GIB]) },
    };
    let found = search(None, dropping_the_last);
    assert!(found.largest_batch == 50 && found.stopped_by.unwrap().contains("no step"));
}

#[test]
fn a_failure_bounds_the_search_unless_nothing_has_run() {
    let failing_above = |most| {
        move |batch| match batch <= most {
            true => Ok(holding(&[u64::from(batch) * MIB])),
            false => Err(Error::invalid_input("too few rows")),
        }
    };
    let found = largest_batch(card(), None, failing_above(20)).unwrap();
    assert!(found.largest_batch == 20 && found.stopped_by.unwrap().contains("too few rows"));
    assert!(largest_batch(card(), None, failing_above(0)).is_err());
}
