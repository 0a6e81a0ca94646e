//! What each reason means, and what to do about it. `kubectl egress` prints these remedies, and `make docs` writes
//! the troubleshooting page from them.

mod table;

pub use table::SECTIONS;

use crate::api::Reason;

/// The reasons that show in one place. Its texts are Markdown, with links within `docs`.
pub struct Section {
    pub title: &'static str,
    pub introduction: &'static str,
    pub rows: &'static [Row],
}

/// Reasons that have the same meaning and remedy.
pub struct Row {
    pub reasons: &'static [Reason],
    pub meaning: &'static str,
    pub remedy: &'static str,
}

/// The remedy for a reason, as plain text. `None` if it needs none.
pub fn find(reason: &Reason) -> Option<String> {
    if let Reason::Other(_) = reason {
        return Some(
            "Resolve the error that Azure gives in the message. The call is tried again.".to_owned(),
        );
    }
    let mut rows = SECTIONS.iter().flat_map(|section| section.rows);
    rows.find(|row| row.reasons.contains(reason)).map(|row| plain(row.remedy) + ".")
}

/// The text without code marks, and with each link as a path in the docs.
fn plain(markdown: &str) -> String {
    markdown.replace("](", " (docs/").replace(['`', '['], "")
}

#[cfg(test)]
mod tests {
    use strum::IntoEnumIterator;

    use super::*;

    #[test]
    fn every_reason_but_good_news_has_a_remedy() {
        use Reason::*;
        let expected = [
            Unstated,
            Accepted,
            Allocated,
            Applied,
            AsExpected,
            Compatible,
            Configured,
            Connected,
            Private,
            Serving,
            Synced,
            AddressesAssigned,
            AddressesChanged,
            KeyRotated,
            Ready,
        ];
        assert_eq!(Vec::from_iter(Reason::iter().filter(|reason| find(reason).is_none())), expected);
    }

    #[test]
    fn a_remedy_is_plain_text() {
        assert_eq!(
            find(&Reason::NotAGatewayPool).unwrap(),
            "Label the pool (docs/install.md#the-gateway-pool)."
        );
        assert_eq!(find(&Reason::GatewayIgnoredOnHostNetwork).unwrap(), "Turn hostNetwork off.");
    }
}
