//! Markup, in which anybody's text can only be text.

use std::fmt;

/// It is made from markup that is written in this program, and from text that is escaped.
#[derive(Clone, Default)]
pub(super) struct Html(String);

/// Makes [`Html`] of a literal, in which each `{}` is filled with text or with other markup.
macro_rules! html {
    ($markup:literal $(, $part:expr)* $(,)?) => {
        $crate::cli::report::html::Html::of_markup(
            format!($markup $(, $crate::cli::report::html::Html::from($part))*),
        )
    };
}
pub(super) use html;

impl Html {
    /// Only [`html!`] calls this.
    pub(super) fn of_markup(markup: String) -> Self {
        Self(markup)
    }
}

/// Characters that show as nothing, or that turn the text around, are spelled out.
impl From<&str> for Html {
    fn from(text: &str) -> Self {
        let hides = |c: char| {
            (c.is_control() && c != '\n' && c != '\t')
                || matches!(
                    c,
                    '\u{ad}' | '\u{61c}' | '\u{200b}' | '\u{200e}' | '\u{200f}' | '\u{feff}'
                )
                || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{206f}')
        };
        let spelled = |c: char| if hides(c) { c.escape_unicode().to_string() } else { c.into() };
        let text: String = text.replace("\r\n", "\n").chars().map(spelled).collect();
        Self(html_escape::encode_quoted_attribute(&text).into_owned())
    }
}

impl From<String> for Html {
    fn from(text: String) -> Self {
        text.as_str().into()
    }
}

impl From<u64> for Html {
    fn from(number: u64) -> Self {
        Self(thousands(number))
    }
}

/// A coordinate in a plot.
impl From<f64> for Html {
    fn from(number: f64) -> Self {
        Self(format!("{number:.2}"))
    }
}

impl<T: Into<Html>> FromIterator<T> for Html {
    fn from_iter<I: IntoIterator<Item = T>>(parts: I) -> Self {
        Self(parts.into_iter().map(|part| part.into().0).collect())
    }
}

impl fmt::Display for Html {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// A heading that begins with `#` is that of a column of numbers. Without rows, it is `none`.
pub(super) fn table<const N: usize>(
    headings: [&str; N],
    rows: impl Iterator<Item = [Html; N]>,
    none: &str,
) -> Html {
    let class = |heading: &str| if heading.starts_with('#') { "number" } else { "text" };
    let line = |cells: [Html; N]| {
        let cell = |(cell, heading)| html!(r#"<td class="{}">{}</td>"#, class(heading), cell);
        html!("<tr>{}</tr>\n", Html::from_iter(cells.into_iter().zip(headings).map(cell)))
    };
    let body = Html::from_iter(rows.map(line));
    if body.0.is_empty() {
        return html!(r#"<p class="none">{}</p>"#, none);
    }
    let head = headings.map(|own| {
        html!(r#"<th scope="col" class="{}">{}</th>"#, class(own), own.trim_start_matches('#'))
    });
    html!(
        "<div class=\"table\"><table><thead><tr>{}</tr></thead><tbody>\n{}</tbody></table></div>",
        Html::from_iter(head),
        body
    )
}

pub(super) fn thousands(number: u64) -> String {
    match number {
        0..1000 => number.to_string(),
        _ => format!("{},{:03}", thousands(number / 1000), number % 1000),
    }
}

/// A time of the admin API, to the second.
pub(super) fn moment(time: &str) -> String {
    time.get(..19).unwrap_or(time).replace('T', " ")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_text_becomes_markup_or_hides(text in "[<>&\"'\u{202e}\u{0}a-z\\PC]{0,30}") {
            let shown = Html::from(text.as_str()).to_string();
            prop_assert!(!shown.contains(['<', '>', '"', '\'', '\u{202e}', '\0']), "{shown}");
        }
    }
}
