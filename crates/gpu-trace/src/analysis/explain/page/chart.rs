//! The plot of memory over time.

use gpu_core::{Error, ErrorKind, Result, display_size};
use maud::{Markup, PreEscaped, html};
use plotters::prelude::*;

use crate::analysis::explain::timeline::{Sample, Timeline};

const SIZE: (u32, u32) = (1120, 290);
const LEFT: u32 = 70;
const MARGIN: u32 = 16;

// The style sheet knows these colours, and replaces them with the theme's.
const INK: RGBColor = RGBColor(0x55, 0x55, 0x55);
const GRID: RGBColor = RGBColor(0xdd, 0xdd, 0xdd);
const LIVE: RGBColor = RGBColor(0x22, 0x66, 0xcc);
const RESERVED: RGBColor = RGBColor(0x99, 0x99, 0x99);
const FAILURE: RGBColor = RGBColor(0xcc, 0x22, 0x22);

pub(super) fn render(timeline: &Timeline) -> Result<Markup> {
    let mut svg = String::new();
    draw(timeline, &mut svg)
        .map_err(|cause| Error::new(ErrorKind::Other, format!("cannot draw the plot: {cause}")))?;
    let readout = |Sample { event, highest, .. }: &Sample| {
        let (live, reserved) = (display_size(highest.live), display_size(highest.reserved));
        format!("event {event}: {live} live, {reserved} reserved")
    };
    let readouts = timeline.samples.iter().map(readout).collect::<Vec<_>>().join(";");
    Ok(html! {
        figure #chart data-from=(LEFT + MARGIN) data-to=(SIZE.0 - MARGIN) data-readouts=(readouts) {
            figcaption {
                span { i.swatch.live {} "live" }
                span { i.swatch.reserved {} "reserved" }
                span { i.swatch.peak {} "peak" }
                span { i.swatch.failure {} "failed request" }
                output {}
            }
            (PreEscaped(svg))
        }
    })
}

fn draw(timeline: &Timeline, svg: &mut String) -> Result<(), DrawingAreaErrorKind<std::io::Error>> {
    let Timeline { samples, peak, peak_event, .. } = timeline;
    let highest = peak.live.max(peak.reserved).max(1);
    let power = (highest.ilog2() / 10).min(4);
    let unit = ["B", "KiB", "MiB", "GiB", "TiB"][power as usize];
    let scaled = |bytes: u64| bytes as f64 / (1_u64 << (10 * power)) as f64;
    let (events, top) = (samples.last().map_or(1, |last| last.event), scaled(highest) * 1.1);

    let area = SVGBackend::with_string(svg, SIZE).into_drawing_area();
    let mut chart = ChartBuilder::on(&area)
        .margin(MARGIN)
        .margin_bottom(0)
        .x_label_area_size(42)
        .y_label_area_size(LEFT)
        .build_cartesian_2d(0..events, 0.0..top)?;
    chart
        .configure_mesh()
        .disable_x_mesh()
        .light_line_style(TRANSPARENT)
        .bold_line_style(GRID)
        .axis_style(GRID)
        .label_style(("sans-serif", 16, &INK))
        .x_desc("events")
        .y_labels(6)
        .y_label_formatter(&|y| format!("{} {unit}", (y * 100.0).round() / 100.0))
        .draw()?;

    // Each sample holds its level from the end of the one before.
    let stairs = |bytes: fn(&Sample) -> u64| {
        let stair =
            move |pair: &[Sample]| [0, 1].map(|at| (pair[at].event, scaled(bytes(&pair[1]))));
        [(0, scaled(bytes(&samples[0])))].into_iter().chain(samples.windows(2).flat_map(stair))
    };
    let filled = |bytes, colour: RGBColor| AreaSeries::new(stairs(bytes), 0.0, colour.mix(0.25));
    chart.draw_series(filled(|sample| sample.highest.reserved, RESERVED).border_style(RESERVED))?;
    chart.draw_series(filled(|sample| sample.highest.live, LIVE).border_style(LIVE))?;
    chart.draw_series(filled(|sample| sample.lowest_live, LIVE))?;
    chart.draw_series([Circle::new((*peak_event, scaled(peak.live)), 4, LIVE.filled())])?;
    for failure in samples.iter().filter(|sample| sample.has_failure) {
        let ends = [(failure.event, 0.0), (failure.event, top)];
        chart.draw_series(LineSeries::new(ends, FAILURE.stroke_width(2)))?;
        chart.draw_series([Cross::new(ends[1], 5, FAILURE.stroke_width(2))])?;
    }
    area.present()
}
