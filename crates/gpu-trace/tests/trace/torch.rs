//! Builds snapshots in PyTorch's layout.

use std::collections::BTreeMap;

use gpu_trace::Explanation;
use serde_json::{Value, json};

use crate::GIB;

/// Writes JSON's values as Python's pickler would, but with no memo.
pub(crate) fn pickle(value: &Value) -> Vec<u8> {
    fn write(value: &Value) -> Vec<u8> {
        let text =
            |text: &str| [b"X", &(text.len() as u32).to_le_bytes()[..], text.as_bytes()].concat();
        match value {
            Value::Null => b"N".into(),
            Value::Bool(truth) => vec![0x89 - u8::from(*truth)],
            Value::Number(number) => match number.as_i128() {
                Some(int @ ..0) => [b"\x8a\x08", &int.to_le_bytes()[..8]].concat(),
                Some(int) => [b"\x8a\x09", &int.to_le_bytes()[..9]].concat(),
                None => [b"G", &number.as_f64().unwrap().to_be_bytes()[..]].concat(),
            },
            Value::String(string) => text(string),
            Value::Array(items) => {
                [b"](", &items.iter().map(write).collect::<Vec<_>>().concat()[..], b"e"].concat()
            }
            Value::Object(entries) => {
                let entries = entries.iter().flat_map(|(key, value)| [text(key), write(value)]);
                [b"}(", &entries.collect::<Vec<_>>().concat()[..], b"u"].concat()
            }
        }
    }
    [b"\x80\x04", &write(value)[..], b"."].concat()
}

pub(crate) fn frame(file: &str, line: u64, function: &str) -> Value {
    json!({ "filename": file, "line": line, "name": function })
}

/// The stack of a line in the training loop.
pub(crate) fn at(line: u64) -> Value {
    json!([frame("train.py", line, "main")])
}

/// The stack of a line in one of a model's layers.
pub(crate) fn in_layer(line: u64) -> Value {
    let call = frame("/env/site-packages/torch/nn/modules/module.py", 1750, "_call_impl");
    json!([frame("model.py", line, "forward"), call, call, frame("train.py", 1, "main")])
}

/// One device's history, and the segments that it leaves.
#[derive(Default)]
pub(crate) struct Torch {
    pub(crate) events: Vec<Value>,
    /// The stream that is current.
    pub(crate) stream: u64,
    /// The pool that new segments belong to.
    pub(crate) pool: [u64; 2],
    segments: BTreeMap<u64, Value>,
    blocks: BTreeMap<u64, Value>,
    made: u64,
}

impl Torch {
    fn event(&mut self, action: &str, address: u64, size: &Value, frames: &Value) {
        let stream = self.stream;
        let event = json!({ "action": action, "addr": address, "size": size, "stream": stream, "frames": frames });
        self.events.push(event);
    }

    pub(crate) fn reserve(&mut self, size: u64) -> u64 {
        self.made += 1;
        let address = self.made * 100 * GIB;
        let segment = json!({ "address": address, "total_size": size, "stream": self.stream, "segment_pool_id": self.pool });
        self.segments.insert(address, segment);
        self.event("segment_alloc", address, &json!(size), &json!([]));
        address
    }

    pub(crate) fn place(&mut self, address: u64, size: u64, frames: Value) {
        self.event("alloc", address, &json!(size), &frames);
        let block = json!({
            "address": address, "size": size, "requested_size": size, "frames": frames,
            "state": "active_allocated",
        });
        self.blocks.insert(address, block);
    }

    /// Gives a block a segment of its own.
    pub(crate) fn alloc(&mut self, size: u64, frames: Value) -> u64 {
        let address = self.reserve(size);
        self.place(address, size, frames);
        address
    }

    /// Lets go of a block that another stream still works on.
    pub(crate) fn retire(&mut self, address: u64) {
        let size = self.blocks[&address]["size"].clone();
        self.event("free_requested", address, &size, &json!([]));
    }

    /// Frees a block, and its segment if it filled one.
    pub(crate) fn free(&mut self, address: u64) {
        self.retire(address);
        let size = &self.blocks.remove(&address).unwrap()["size"];
        self.event("free_completed", address, size, &json!([]));
        if self.segments.get(&address).is_some_and(|segment| segment["total_size"] == *size) {
            self.segments.remove(&address);
            self.event("segment_free", address, size, &json!([]));
        }
    }

    pub(crate) fn oom(&mut self, size: u64, device_free: u64, frames: Value) {
        self.events.push(json!({
            "action": "oom", "size": size, "device_free": device_free, "stream": self.stream,
            "frames": frames,
        }));
    }

    /// Makes it a recording that kept no frames.
    pub(crate) fn forget_stacks(&mut self) {
        let holders = self.events.iter_mut().chain(self.blocks.values_mut());
        holders.for_each(|holder| holder["frames"] = json!([]));
    }

    pub(crate) fn segments(&self, device: usize) -> Vec<Value> {
        let describe = |(&start, segment): (&u64, &Value)| {
            let mut segment = segment.clone();
            let blocks = self.blocks.range(start..start + segment["total_size"].as_u64().unwrap());
            segment["blocks"] = blocks.map(|(_, block)| block.clone()).collect();
            segment["device"] = device.into();
            segment
        };
        self.segments.iter().map(describe).collect()
    }

    pub(crate) fn dump(&self) -> Vec<u8> {
        pickle(&json!({ "segments": self.segments(0), "device_traces": [self.events] }))
    }

    pub(crate) fn explain(&self) -> Explanation {
        crate::explain(self.dump())
    }
}
