//! The throughput of writes against their block size, in colours that show on a light page and on a dark one.

use crate::results::{Cell, Role, Unit};
use anyhow::Result;
use farside_cli::units::size;
use plotters::{coord::Shift, prelude::*};
use std::collections::BTreeMap;

const PANELS: [(&str, &str); 3] =
    [("alloc", "One host, library memory"), ("user", "One host, user memory"), ("tcp", "TCP on loopback")];
const PANEL: (u32, u32) = (290, 250);
const LEGEND_HEIGHT: u32 = 26;
const GREY: RGBColor = RGBColor(125, 133, 144);
const OURS: RGBColor = RGBColor(47, 129, 247);
const PEERS: [RGBColor; 5] = [
    RGBColor(219, 109, 40),
    RGBColor(46, 160, 67),
    RGBColor(163, 113, 247),
    RGBColor(219, 97, 162),
    RGBColor(187, 150, 9),
];

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;
/// For each path and block size, the GB/s of a contender's best configuration.
type Speeds<'a> = BTreeMap<(&'a str, u64), f64>;

struct Curve<'a> {
    name: &'a str,
    style: ShapeStyle,
    speeds: Speeds<'a>,
}

/// An SVG, unless there is nothing to draw.
pub fn throughput(cells: &[Cell]) -> Result<Option<String>> {
    let curves = curves(cells);
    let points = || curves.iter().flat_map(|curve| &curve.speeds);
    let panels = Vec::from_iter(PANELS.into_iter().filter(|(path, _)| points().any(|((on, _), _)| on == path)));
    if panels.is_empty() {
        return Ok(None);
    }
    let range = |values: Vec<f64>| {
        values.iter().copied().fold(f64::MAX, f64::min)..values.into_iter().fold(0.0, f64::max) * 1.3
    };
    let blocks = range(points().map(|((_, block), _)| *block as f64).collect());
    let speeds = range(points().map(|(_, speed)| *speed).collect());

    let mut svg = String::new();
    let whole = SVGBackend::with_string(&mut svg, (PANEL.0 * PANELS.len() as u32, PANEL.1 + LEGEND_HEIGHT));
    let (top, bottom) = whole.into_drawing_area().split_vertically(PANEL.1);
    for (area, (path, title)) in top.split_evenly((1, panels.len())).into_iter().zip(panels) {
        let mut chart = ChartBuilder::on(&area)
            .caption(title, font(17))
            .margin(6)
            .x_label_area_size(22)
            .y_label_area_size(34)
            .build_cartesian_2d(blocks.clone().log_scale().base(32.0), speeds.clone().log_scale())?;
        chart
            .configure_mesh()
            .max_light_lines(0)
            .bold_line_style(GREY.mix(0.25))
            .axis_style(TRANSPARENT)
            .label_style(font(14))
            .x_labels(6)
            .y_labels(6)
            .x_label_formatter(&|bytes| size(bytes.round() as usize))
            .y_label_formatter(&|speed| format!("{}", *speed as f32))
            .draw()?;
        // Farside is first in the legend, and on top here.
        for curve in curves.iter().rev() {
            let points = curve.speeds.iter().filter(|((on, _), _)| *on == path);
            chart
                .draw_series(LineSeries::new(points.map(|((_, block), speed)| (*block as f64, *speed)), curve.style))?;
        }
    }
    legend(&bottom, &curves)?;
    bottom.present()?;
    drop((top, bottom));
    Ok(Some(svg))
}

/// Farside, the peers and the limit.
fn curves(cells: &[Cell]) -> Vec<Curve<'_>> {
    let mut all: BTreeMap<(Role, &str), Speeds<'_>> = BTreeMap::new();
    let plotted = |cell: &&Cell| {
        cell.suite == "sizes" && cell.unit == Unit::Micros && PANELS.iter().any(|(path, _)| *path == cell.path)
    };
    for cell in cells.iter().filter(plotted) {
        let Some(batch) = cell.batch.filter(|batch| batch.write) else { continue };
        for (entry, micros) in cell.entries.iter().filter_map(|entry| Some((entry, entry.median()?))) {
            let name = match entry.role {
                Role::Farside => "Farside",
                Role::Variant => continue,
                Role::Peer => entry.who.split(',').next().unwrap_or_default(),
                Role::Limit => "machine's limit",
            };
            let best = all.entry((entry.role, name)).or_default().entry((&cell.path, batch.block_bytes)).or_default();
            *best = best.max(batch.bytes as f64 / micros / 1e3);
        }
    }
    let curve = |(index, ((role, name), speeds)): (usize, _)| {
        let style = match role {
            Role::Farside => OURS.stroke_width(3),
            Role::Limit => GREY.stroke_width(2),
            _ => PEERS[index.saturating_sub(1) % PEERS.len()].stroke_width(2),
        };
        Curve { name, style, speeds }
    };
    all.into_iter().enumerate().map(curve).collect()
}

fn legend(area: &Area<'_>, curves: &[Curve<'_>]) -> Result<()> {
    area.draw_text("GB/s written, by block size", &font(15), (12, 8))?;
    let mut x = 215;
    for curve in curves {
        area.draw(&PathElement::new([(x, 13), (x + 18, 13)], curve.style))?;
        area.draw_text(curve.name, &font(15), (x + 23, 8))?;
        x += 45 + 7 * curve.name.len() as i32;
    }
    Ok(())
}

fn font(size: u32) -> TextStyle<'static> {
    ("sans-serif", size).into_font().color(&GREY)
}
