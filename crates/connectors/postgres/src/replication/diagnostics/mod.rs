//! What `lakegate doctor` finds about a `changes` trigger. It only reads, and prints the SQL that fixes each problem.

mod privileges;
mod publishing;
mod relations;
mod server;

use lakegate_config::file::Changes;
use lakegate_core::{Error, Result};
use lakegate_state::capture::CaptureState;

use self::{relations::Relations, server::ServerSetup};
use super::{
    catalog::PublicationCatalog,
    publication::{Findings, PublicationUpdate},
};
use crate::{MaskKey, Session};

/// One thing that is wrong, or could be better.
#[derive(Debug)]
pub enum Finding {
    /// It stops capture, delivery or the application's writes.
    Problem(Error),
    Advice(Error),
}

/// One pipeline's trigger, and what is stored about it.
pub struct CaptureSetup<'a> {
    pub settings: &'a Changes,
    /// `None` before the first poll.
    pub state: Option<&'a CaptureState>,
    /// What the names of the pipeline's slots start with.
    pub slot_prefix: &'a str,
    pub mask_key: Option<&'a MaskKey>,
    /// The `table` of each check of the batch.
    pub checked_tables: &'a [String],
}

impl CaptureSetup<'_> {
    /// The findings about the server, the role and the publication, in the order in which to fix them.
    pub async fn list_findings(&self, session: &Session) -> Result<Vec<Finding>> {
        session.begin_transaction(true).await?;
        let server = ServerSetup::load(session).await?;
        let relations = Relations::load(session, server.version).await?;
        let catalog = PublicationCatalog::load(session, &self.settings.publication).await?;
        session.commit().await?;
        let mut findings = server.list_findings(self.slot_prefix);
        if catalog.has_all_operations.is_none() {
            findings.extend(publishing::plan_creation(&self.settings.publication, &relations));
        } else {
            findings.extend(publishing::plan_completion(&self.settings.publication, &catalog, &relations));
            findings.extend(self.check_tables(&catalog, &relations, &server.role));
        }
        Ok(findings)
    }

    /// The state with the tables that the next poll would store.
    pub async fn preview_state(&self, session: &Session) -> Result<CaptureState> {
        session.begin_transaction(true).await?;
        let catalog = PublicationCatalog::load(session, &self.settings.publication).await?;
        session.commit().await?;
        Ok(self.apply_catalog(&catalog)?.0)
    }

    fn apply_catalog(&self, catalog: &PublicationCatalog) -> Result<(CaptureState, Findings)> {
        let mut state = self.state.cloned().unwrap_or_else(|| CaptureState::new(Default::default()));
        state.checked_tables = self.checked_tables.to_vec();
        let update = PublicationUpdate {
            catalog,
            settings: self.settings,
            mask_key_id: self.mask_key.map(MaskKey::compute_id),
            empty_partitions: Default::default(),
            skips_snapshots: false,
        };
        update.apply(&mut state).map(|found| (state, found))
    }

    /// What the next poll would find, and what a snapshot would be denied.
    fn check_tables(&self, catalog: &PublicationCatalog, relations: &Relations, role: &str) -> Vec<Finding> {
        let (mut state, found) = match self.apply_catalog(catalog) {
            Ok(applied) => applied,
            Err(error) => return vec![Finding::Problem(error)],
        };
        // The first problem is then that of the operations, for which `plan_completion` has the SQL.
        let problems = found.problems.into_iter().skip(usize::from(catalog.has_all_operations == Some(false)));
        let mut problems: Vec<Error> =
            problems.map(|problem| publishing::add_identity_fix(problem, catalog, relations)).collect();
        problems.extend(state.list_check_problems(self.checked_tables));
        problems.extend(privileges::check_privileges(&state, relations, role));
        (state.problem, state.checked_tables) = (None, Vec::new());
        problems.extend(state.find_hold());
        let advice = found.warnings.into_iter().map(|warning| Finding::Advice(Error::invalid(warning)));
        problems.into_iter().map(Finding::Problem).chain(advice).collect()
    }
}
