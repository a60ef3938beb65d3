//! Ratios to the fastest peer, as a bar chart.

use crate::Outcome;

const LABELS_WIDTH: f64 = 160.0;
const PIXELS_PER_RATIO: f64 = 110.0;
/// Longer bars are cut; their labels are exact.
const LONGEST_RATIO: f64 = 4.5;
const COLOURS: [&str; 2] = ["#1f5fa8", "#7fb2e5"];

pub fn draw(outcomes: &[Outcome]) -> String {
    let x = |ratio: f64| LABELS_WIDTH + ratio.min(LONGEST_RATIO) * PIXELS_PER_RATIO;
    let (mut shapes, mut y) = (Vec::new(), 44);
    for runs in outcomes.chunk_by(|a, b| a.case == b.case) {
        let Some(target) = runs[0].target else { continue };
        let (top, case) = (y, runs[0].case);
        for (Outcome { ratio, workers, .. }, colour) in runs.iter().zip(COLOURS.iter().cycle()) {
            let (end, label_x) = (x(*ratio), x(ratio.max(target).max(1.0)) + 6.0);
            let digits = if *ratio < 100.0 { 2 } else { 0 };
            shapes.push(format!(
                r#"<rect x="{LABELS_WIDTH}" y="{y}" width="{:.1}" height="12" fill="{colour}"/><text x="{label_x:.1}" y="{}" font-size="11">{ratio:.digits$}× ({workers})</text>"#,
                end - LABELS_WIDTH,
                y + 10,
            ));
            y += 13;
        }
        shapes.push(format!(
            r##"<text x="150" y="{}" text-anchor="end">{case}</text><path d="M{:.1} {}V{}" stroke="#d9480f" stroke-width="2"/>"##,
            (top + y) / 2 + 4,
            x(target),
            top - 2,
            y + 1,
        ));
        y += 9;
    }
    format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="760" height="{y}" font-family="sans-serif" font-size="13">
<rect width="100%" height="100%" fill="white"/>
<text x="10" y="22">Throughput over the fastest peer's (tokio workers in brackets). Dashed: level. Orange: target.</text>
{}
<path d="M{} 38V{y}" stroke="black" stroke-dasharray="3"/>
</svg>
"#,
        shapes.join("\n"),
        x(1.0),
    )
}
