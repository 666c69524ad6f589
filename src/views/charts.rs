//! Charts as SVG.

use super::text::printable;
use plotters::coord::Shift;
use plotters::prelude::*;
use std::ops::Range;

pub(super) const OURS: RGBColor = RGBColor(31, 111, 178);
pub(super) const OTHER: RGBColor = RGBColor(186, 194, 202);
const FONT: (&str, u32) = ("sans-serif", 15);

type Drawn = Result<(), DrawingAreaErrorKind<std::io::Error>>;

pub(super) enum Mark {
    Bars,
    Line,
    /// Each with a label.
    Dots(Vec<String>),
}

pub(super) struct Series {
    pub mark: Mark,
    pub colour: RGBColor,
    pub points: Vec<(f64, f64)>,
}

pub(super) struct Chart<'a> {
    pub title: &'a str,
    pub x_axis: &'a str,
    /// Whether x counts things, and so has ticks only at whole numbers.
    pub counts: bool,
    pub y_label: &'a dyn Fn(f64) -> String,
    pub series: Vec<Series>,
}

/// The charts side by side.
pub(super) fn svg(charts: &[Chart], size: (u32, u32)) -> String {
    let mut text = String::new();
    let draw = |whole: DrawingArea<SVGBackend, Shift>| -> Drawn {
        whole.fill(&WHITE)?;
        charts
            .iter()
            .zip(whole.split_evenly((1, charts.len())))
            .try_for_each(|(chart, area)| chart.draw(&area))?;
        whole.present()
    };
    // Writing to a string cannot fail.
    draw(SVGBackend::with_string(&mut text, size).into_drawing_area()).unwrap_or_default();
    text
}

impl Chart<'_> {
    fn draw(&self, area: &DrawingArea<SVGBackend, Shift>) -> Drawn {
        let points = || self.series.iter().flat_map(Series::finite);
        let floor =
            self.series.iter().any(|series| matches!(series.mark, Mark::Bars)).then_some(0.0);
        let x = span(points().map(|(x, _)| x), if self.counts { 0.0 } else { 0.08 });
        let x = if self.counts { x.start.round() - 0.6..x.end.round() + 0.6 } else { x };
        let mut y = span(points().map(|(_, y)| y).chain(floor), 0.08);
        if floor.is_some() && points().all(|(_, y)| y >= 0.0) {
            y.start = 0.0;
        }
        let mut chart = ChartBuilder::on(area)
            .caption(printable(self.title), ("sans-serif", 18))
            .margin(10)
            .x_label_area_size(38)
            .y_label_area_size(74)
            .build_cartesian_2d(x, y)?;
        let x_label = |x: &f64| {
            if self.counts && (x - x.round()).abs() > 1e-6 {
                String::new()
            } else {
                format!("{}", (x * 1e3).round() / 1e3)
            }
        };
        chart
            .configure_mesh()
            .disable_x_mesh()
            .max_light_lines(0)
            .bold_line_style(BLACK.mix(0.1))
            .y_labels(6)
            .label_style(FONT)
            .x_desc(self.x_axis)
            .x_label_formatter(&x_label)
            .y_label_formatter(&|y| (self.y_label)(*y))
            .draw()?;
        for series in &self.series {
            let style = series.colour.filled();
            match &series.mark {
                Mark::Bars => chart.draw_series(
                    series
                        .finite()
                        .map(|(x, y)| Rectangle::new([(x - 0.4, 0.0), (x + 0.4, y)], style)),
                )?,
                Mark::Line => chart.draw_series(
                    LineSeries::new(series.finite(), style.stroke_width(2)).point_size(3),
                )?,
                Mark::Dots(labels) => {
                    let dot = |(point, label): (_, &String)| {
                        EmptyElement::at(point)
                            + Circle::new((0, 0), 5, style)
                            + Text::new(label.clone(), (7, 4), FONT)
                    };
                    chart.draw_series(series.finite().zip(labels).map(dot))?
                }
            };
        }
        Ok(())
    }
}

impl Series {
    fn finite(&self) -> impl Iterator<Item = (f64, f64)> {
        self.points.iter().copied().filter(|(x, y)| (x + y).is_finite())
    }
}

/// All `values`, with a share of their extent on each side. It is never empty.
fn span(values: impl Iterator<Item = f64>, margin: f64) -> Range<f64> {
    let (low, high) = values
        .map(|value| (value, value))
        .reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)))
        .unwrap_or((0.0, 1.0));
    let room = margin * if high > low { high - low } else { high.abs().max(1e-6) };
    low - room..high + room
}
