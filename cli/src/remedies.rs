//! Adds to each finding what to do about it.

use egress_common::remedies;
use egress_common::review::{Finding, Outcome};

pub fn add(findings: &mut [Finding]) {
    for finding in findings.iter_mut().filter(|found| found.outcome != Outcome::Ok && found.remedy.is_empty())
    {
        finding.remedy = remedies::find(&finding.reason).unwrap_or_default();
    }
}
