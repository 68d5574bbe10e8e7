//! The picture of the layout: all segments end to end, wrapped like text.

use foldhash::HashMap;
use gpu_core::display_size as size;
use maud::{Markup, html};

use super::{COLOURS, colour, swatch};
use crate::analysis::explain::Explanation;
use crate::analysis::explain::findings::short;
use crate::analysis::explain::layout::Piece;
use crate::analysis::trace::{Origin, SHARED};

const ROWS: u64 = 8;
/// Each cell is a few pixels wide, and shows the piece at its middle.
const CELLS_IN_A_ROW: u64 = 400;

pub(super) fn render(explanation: &Explanation) -> Markup {
    let Explanation { layout, lines, .. } = explanation;
    let ranks: HashMap<_, _> =
        lines.iter().enumerate().map(|(rank, line)| (line.id, rank)).collect();
    let total = layout.pieces.iter().fold(0, |sum: u64, piece| sum.saturating_add(piece.bytes));
    let cells = cells(&layout.pieces, total);
    let run = |run: &[Cell]| {
        let piece = &layout.pieces[run[0].piece];
        let rank = piece.line.and_then(|line| ranks.get(&line).copied());
        let idle = if piece.pool == SHARED { "idle" } else { "idle, in a private pool" };
        let owner = rank.map_or(idle.into(), |rank| short(&lines[rank].source));
        let title = format!("{} on stream {}: {owner}", size(piece.bytes), piece.stream);
        let class = rank.map_or("idle".into(), colour);
        html! { i.(class).edge[run[0].starts_segment] style={ "flex:" (run.len()) } title=(title) {} }
    };
    let segments = match explanation.origin {
        Origin::Snapshot { .. } => "segments",
        Origin::Rows | Origin::Recording => "runs of neighbouring blocks",
    };
    let holders = lines.iter().take_while(|line| line.at_peak_bytes > 0);
    html! {
        figure #layout {
            figcaption {
                @for (rank, line) in holders.clone().take(COLOURS).enumerate() {
                    span { (swatch(rank)) (short(&line.source)) }
                }
                @if holders.count() > COLOURS { span { (swatch(COLOURS)) "other lines" } }
                span { i.swatch.idle {} "idle" }
            }
            @for row in cells.chunks(CELLS_IN_A_ROW as usize) {
                div.row { @for cells in row.chunk_by(|a, b| a.piece == b.piece) { (run(cells)) } }
            }
            p.aside {
                "In order of address, " (size(total / ROWS)) " a row, with a mark where each of the "
                (segments) " begins (" (layout.segments()) " in all). Point at a block for its size and line."
            }
        }
    }
}

struct Cell {
    piece: usize,
    starts_segment: bool,
}

fn cells(pieces: &[Piece], total: u64) -> Vec<Cell> {
    let count = u128::from(ROWS * CELLS_IN_A_ROW);
    let (mut cells, mut end, mut starts_segment) = (Vec::new(), 0_u64, false);
    for (index, piece) in pieces.iter().enumerate() {
        end = end.saturating_add(piece.bytes);
        starts_segment |= piece.starts_segment;
        let filled = (u128::from(end) * count + u128::from(total / 2)) / u128::from(total);
        cells.resize_with(filled as usize, || Cell {
            piece: index,
            starts_segment: std::mem::take(&mut starts_segment),
        });
    }
    cells
}
