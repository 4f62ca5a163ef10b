//! Summaries of ended runs, in pages, so that history and reports need not read every run.

use std::collections::HashSet;

use futures::{StreamExt, TryStreamExt};
use lakegate_aws::Aws;
use lakegate_core::Result;
use lakegate_state::{keys, run::RunSummary};

use crate::records;

const FIRST_PAGE: u32 = 9_999_999;
/// A page closes at this many runs or measures, which keeps it small enough to rewrite for each run.
const PAGE_RUNS: usize = 250;
const PAGE_MEASURES: usize = 5000;

/// Adds `summary` to its pipeline's journal.
pub async fn append_summary(aws: &Aws, summary: &RunSummary) -> Result<()> {
    let pipeline = &summary.id.pipeline;
    let directory = keys::format_journal_prefix(pipeline);
    let newest = aws.objects().list_objects(&aws.store.format_url(&directory), 1).await?;
    let number = |key: &str| key.strip_prefix(&directory)?.strip_suffix(".json")?.parse().ok();
    let mut countdown = newest.first().and_then(|page| number(&page.key)).unwrap_or(FIRST_PAGE);
    let add = |slot: &mut Option<Vec<RunSummary>>| {
        let page = slot.get_or_insert_default();
        match page.iter().position(|other| other.id == summary.id) {
            Some(at) if page[at].attempt <= summary.attempt => page[at] = summary.clone(),
            Some(_) => {}
            None if page.len() >= PAGE_RUNS
                || page.iter().map(|run| run.measures.len()).sum::<usize>() >= PAGE_MEASURES =>
            {
                return Ok(false);
            }
            None => page.push(summary.clone()),
        }
        Ok(true)
    };
    while !aws.store.update_record(&keys::format_journal_key(pipeline, countdown), add).await? {
        countdown -= 1;
    }
    Ok(())
}

/// The latest completion of each run, most recently ended first. Pages are read until `enough` is satisfied.
pub async fn read_summaries(
    aws: &Aws,
    pipeline: &str,
    page_limit: usize,
    enough: impl Fn(&[RunSummary]) -> bool,
) -> Result<Vec<RunSummary>> {
    let (mut summaries, mut seen) = (Vec::new(), HashSet::new());
    let (mut names, mut index, mut remaining_pages) = (vec![pipeline.to_owned()], 0, page_limit);
    while let Some(name) = names.get(index).filter(|_| remaining_pages > 0) {
        let prefix = aws.store.format_url(&keys::format_journal_prefix(name));
        let pages = aws.objects().list_objects(&prefix, remaining_pages).await?;
        // Most readers need only the newest page.
        let (newest, older) = pages.split_at(pages.len().min(1));
        for group in std::iter::once(newest).chain(older.chunks(8)).filter(|group| !group.is_empty()) {
            let reads =
                futures::stream::iter(group).map(async |page| aws.store.get_record::<Vec<RunSummary>>(&page.key).await);
            for mut page in reads.buffered(8).try_collect::<Vec<_>>().await?.into_iter().flatten() {
                page.sort_by_key(|summary| summary.completion.at);
                page.iter_mut().for_each(|summary| summary.id.pipeline = pipeline.into());
                summaries.extend(page.into_iter().rev().filter(|summary| seen.insert(summary.id.id.clone())));
            }
            if enough(&summaries) {
                return Ok(summaries);
            }
        }
        // The journal continues under the pipeline's former names.
        if index == 0 {
            names.extend(records::load_state(aws, pipeline).await?.former_names);
        }
        (index, remaining_pages) = (index + 1, remaining_pages.saturating_sub(pages.len()));
    }
    Ok(summaries)
}
