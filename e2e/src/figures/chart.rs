//! A bar for each figure that has a target, as SVG.

use super::Figure;

const LABEL_WIDTH: f64 = 380.0;
/// Of a bar that takes all that its target allows.
const TARGET_WIDTH: f64 = 300.0;
const LONGEST_SHARE: f64 = 1.3;
const ROW_HEIGHT: usize = 22;
const TOP: usize = 34;

pub fn draw(figures: &[Figure]) -> String {
    let shares = Vec::from_iter(figures.iter().filter_map(|figure| Some((figure, figure.share()?))));
    let bar = |(index, (figure, share)): (usize, &(&Figure, f64))| {
        let (top, length) = (TOP + index * ROW_HEIGHT, share.clamp(0.0, LONGEST_SHARE) * TARGET_WIDTH);
        let (colour, verdict) = if figure.is_missed() { ("#c4442c", ", missed") } else { ("#3572a5", "") };
        let (baseline, label_end) = (top + 12, LABEL_WIDTH - 8.0);
        let number_start = LABEL_WIDTH + length.max(TARGET_WIDTH) + 8.0;
        format!(
            r#"<text x="{label_end}" y="{baseline}" text-anchor="end">{}</text>
<rect x="{LABEL_WIDTH}" y="{top}" width="{length:.0}" height="15" fill="{colour}"/>
<text x="{number_start:.0}" y="{baseline}">{:.0}%{verdict}</text>
"#,
            figure.title,
            share * 100.0
        )
    };
    let (width, height) =
        (LABEL_WIDTH + TARGET_WIDTH * LONGEST_SHARE + 110.0, TOP + shares.len() * ROW_HEIGHT + 8);
    let (line, bars) = (LABEL_WIDTH + TARGET_WIDTH, String::from_iter(shares.iter().enumerate().map(bar)));
    format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0}" height="{height}" font-family="sans-serif" font-size="13">
<rect width="100%" height="100%" fill="white"/>
<text x="{line}" y="20" text-anchor="end" font-weight="bold">How much of its target each figure takes. Shorter is better</text>
{bars}<path d="M{line} 28V{height}" stroke="black" stroke-dasharray="4"/>
</svg>
"#
    )
}
