//! The cards that can be named.

use gpu_core::{Error, Result, display_size};
use serde::Serialize;

const MIB: u64 = 1 << 20;

/// What cuBLAS, cuDNN and loaded kernels add to the context: about the gap between PyTorch's
/// reserved memory and NVML's figure in the records of xMem (arXiv 2510.21048).
pub const LIBRARY_BYTES: u64 = 75 * MIB;

/// An NVIDIA card, as PyTorch sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Card {
    /// What `--card` takes.
    pub name: &'static str,
    /// `total_memory`, which is less than the size on the box.
    pub memory_bytes: u64,
    /// The compute capability, which decides among the attention kernels.
    pub capability: (u8, u8),
    /// How many streaming multiprocessors it has.
    pub multiprocessors: u32,
}

/// Smallest first. Memory is the least that `torch.cuda.get_device_properties` or llama.cpp
/// printed for the card in the public Linux logs that were found (drivers differ by up to 1%), and
/// for the RTX 3060 and 4060 the figure in xMem's records. ECC is on where it is by default.
pub const CARDS: [Card; 15] = [
    card("RTX-4060", 7_932, (8, 9), 24),
    card("RTX-3060", 12_037, (8, 6), 28),
    card("T4", 15_079, (7, 5), 40),
    card("L4", 22_565, (8, 9), 58),
    card("A10G", 22_587, (8, 6), 80),
    card("RTX-4090", 24_080, (8, 9), 128),
    card("RTX-3090", 24_123, (8, 6), 82),
    card("RTX-5090", 32_109, (12, 0), 170),
    card("A100-40GB", 40_326, (8, 0), 108),
    card("A40", 45_416, (8, 6), 84),
    card("L40S", 45_589, (8, 9), 142),
    card("H100", 81_079, (9, 0), 132),
    card("A100-80GB", 81_151, (8, 0), 108),
    card("H200", 143_156, (9, 0), 132),
    card("B200", 182_631, (10, 0), 148),
];

const fn card(name: &'static str, mib: u64, capability: (u8, u8), multiprocessors: u32) -> Card {
    Card { name, memory_bytes: mib * MIB, capability, multiprocessors }
}

impl Card {
    /// Finds a card by its name here, a part of it such as `4090`, or the name that `nvidia-smi`
    /// prints.
    pub fn named(name: &str) -> Result<Self> {
        let asked = words(name);
        let is_spelled = |card: &&Self| words(card.name).concat() == asked.concat();
        let is_described = |card: &&Self| asked.iter().all(|word| card.goes_by(word));
        let matches: Vec<_> = match CARDS.iter().find(is_spelled) {
            Some(card) => vec![card],
            None => CARDS.iter().filter(is_described).collect(),
        };
        let list = |cards: Vec<&Self>| {
            let entry =
                |card: &Self| format!("{} ({})", card.name, display_size(card.memory_bytes));
            cards.into_iter().map(entry).collect::<Vec<_>>().join(", ")
        };
        Err(Error::invalid_input(match matches[..] {
            [card] => return Ok(*card),
            [] => format!(
                "no card is called {name:?}. Give its --memory, or one of {}",
                list(CARDS.iter().collect())
            ),
            _ => format!("{name:?} could be any of {}", list(matches)),
        }))
    }

    /// A card of which only the memory is known. It is taken for an Ampere card with as many
    /// multiprocessors for its size as an RTX 3090, up to as many as an L40S.
    pub fn with_memory(bytes: u64) -> Self {
        let multiprocessors = (bytes / (294 * MIB)).clamp(1, 142) as u32;
        Self { name: "", memory_bytes: bytes, capability: (8, 6), multiprocessors }
    }

    /// The bare CUDA context: 2 KiB for each thread that the card can hold, and 8 MiB.
    ///
    /// That is within 4% of what users measured on an RTX 4060 Ti and an RTX PRO 6000 (107 and
    /// 555 MiB, ggml-org/llama.cpp#23604), an RTX 3090 (256 MiB, invoke-ai/InvokeAI#9413) and an
    /// RTX 6000 Ada (426 MiB, unslothai/unsloth-zoo#1053).
    pub fn context_bytes(&self) -> u64 {
        let threads_each = match self.capability {
            (7, 5) => 1024,
            (8, 6..) | (12, _) => 1536,
            _ => 2048,
        };
        u64::from(self.multiprocessors) * threads_each * 2048 + 8 * MIB
    }

    /// What is left for PyTorch's allocator.
    pub fn available_bytes(&self) -> u64 {
        self.memory_bytes.saturating_sub(self.context_bytes() + LIBRARY_BYTES)
    }

    /// Whether `word` is in the name, or is the size on the box.
    fn goes_by(&self, word: &str) -> bool {
        let boxed = word.strip_suffix("gb").or(word.strip_suffix('g'));
        let share = |gb: u64| self.memory_bytes as f64 / (gb << 30) as f64;
        let is_size = |gb: u16| (0.9..=1.0).contains(&share(gb.into()));
        words(self.name).iter().any(|own| own == word)
            || boxed.and_then(|gb| gb.parse().ok()).is_some_and(is_size)
    }
}

/// Without the words that say nothing about memory.
fn words(name: &str) -> Vec<String> {
    let is_idle = |word: &str| {
        ["", "nvidia", "geforce", "tesla", "pcie"].contains(&word)
            || word.starts_with("sxm")
            || word.starts_with("hbm")
    };
    let name = name.to_lowercase();
    let words = name.split(|c: char| !c.is_ascii_alphanumeric());
    words.filter(|word| !is_idle(word)).map(String::from).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cards_are_found_by_the_names_that_people_use() {
        for (asked, found) in [
            ("NVIDIA GeForce RTX 3060", "RTX-3060"),
            ("rtx4090", "RTX-4090"),
            ("4090", "RTX-4090"),
            ("NVIDIA A100-SXM4-80GB", "A100-80GB"),
            ("a100_40g", "A100-40GB"),
            ("NVIDIA H100 80GB HBM3", "H100"),
            ("Tesla T4", "T4"),
            ("l4", "L4"),
        ] {
            assert_eq!(Card::named(asked).unwrap().name, found);
        }
    }

    #[test]
    fn a_card_that_is_not_in_the_table_is_not_taken_for_a_relative() {
        for asked in ["RTX 4060 Ti", "H100 NVL", "RTX 3060 8GB", "L40", "MI300X"] {
            assert!(Card::named(asked).unwrap_err().to_string().contains("--memory"), "{asked}");
        }
        let ambiguous = Card::named("A100").unwrap_err().to_string();
        assert!(ambiguous.contains("A100-40GB") && ambiguous.contains("A100-80GB"));
    }

    #[test]
    fn the_context_agrees_with_the_measured_ones() {
        for (capability, multiprocessors, mib) in
            [((8, 9), 34, 107), ((8, 6), 82, 256), ((8, 9), 142, 426), ((12, 0), 188, 555)]
        {
            let context = card("", 0, capability, multiprocessors).context_bytes();
            assert!(context.abs_diff(mib * MIB) < mib * MIB / 25, "{mib} MiB");
        }
    }
}
