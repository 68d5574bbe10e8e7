//! Puts a trace through the model of PyTorch's allocator, to compare it with the real one.
//!
//! `replay_csv [--expandable] < TRACE.csv` prints the peak reserved and the least limit.

use std::collections::HashMap;
use std::error::Error;
use std::{env, io};

use gpu_fit::{Block, Event, Recording, Replay};

fn main() -> Result<(), Box<dyn Error>> {
    let mut recording = Recording::default();
    recording.settings.expandable_segments = env::args().any(|flag| flag == "--expandable");
    let mut blocks = HashMap::new();
    for line in io::stdin().lines() {
        let line = line?;
        let [op, id, bytes, stream] = line.split(',').collect::<Vec<_>>()[..] else { continue };
        let block = || blocks.get(id).copied().ok_or(format!("{id} is not live"));
        recording.events.push(match op {
            "alloc" => {
                let (bytes, stream) = (bytes.parse()?, stream.parse()?);
                blocks.insert(id.to_owned(), recording.blocks.len());
                recording.blocks.push(Block { bytes, stream, ..Block::default() });
                Event::Alloc(recording.blocks.len() - 1)
            }
            "use" => Event::Use(block()?, stream.parse()?),
            "free" => Event::Free(block()?),
            "sync" => Event::Sync(stream.parse().ok()),
            _ => continue,
        });
    }
    let reserved = Replay::unlimited(&recording).peak_reserved_bytes;
    let least = Replay::least_limit(&recording);
    println!(r#"{{"peak_reserved":{reserved},"min_capacity":{least}}}"#);
    Ok(())
}
