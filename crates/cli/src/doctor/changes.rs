//! `doctor` for a `changes` trigger, which can have many findings.

use lakegate_config::{
    deployment::Pipeline,
    file::{Changes, Connection},
};
use lakegate_core::{Error, Result};
use lakegate_postgres::{
    MaskKey, Session,
    replication::{CaptureSetup, Finding},
};
use lakegate_state::capture::CaptureState;
use tokio::time::Instant;

use super::{Doctor, QUERY_TIMEOUT};

impl Doctor<'_> {
    /// Records each finding about the trigger of `pipeline` as a diagnosis of `subject`, or else one that is `ok`.
    pub(super) async fn record_capture_diagnoses(&mut self, subject: &str, pipeline: &Pipeline, settings: &Changes) {
        let mask_key = MaskKey::load(&self.client.aws.secrets, settings.get_mask_secret()).await;
        let found =
            self.list_capture_findings(pipeline, settings, mask_key.as_ref().ok().and_then(Option::as_ref)).await;
        lakegate_postgres::close_dropped_sessions().await;
        let mut findings = Vec::from_iter(mask_key.err().map(Finding::Problem));
        findings.extend(found.unwrap_or_else(|error| vec![Finding::Problem(error)]));
        if findings.is_empty() {
            self.record_diagnosis(subject.into(), Ok(None));
        }
        for finding in findings {
            let result = match finding {
                Finding::Problem(error) => Err(self.client.deployment.add_resolution(pipeline.name(), error)),
                Finding::Advice(error) => Ok(Some(error)),
            };
            self.record_diagnosis(subject.into(), result);
        }
    }

    /// The capture state that the next poll of `pipeline` would have.
    pub(super) async fn preview_capture(
        &self,
        pipeline: &Pipeline,
        settings: &Changes,
        session: &Session,
    ) -> Result<CaptureState> {
        let (state, checked_tables) = (self.load_state(pipeline).await?, pipeline.list_checked_tables());
        let slot_prefix = &self.client.aws.format_slot_prefix(state.get_slot_owner(pipeline.name()));
        let setup =
            CaptureSetup { settings, state: state.capture.as_ref(), slot_prefix, mask_key: None, checked_tables };
        setup.preview_state(session).await
    }

    async fn list_capture_findings(
        &self,
        pipeline: &Pipeline,
        settings: &Changes,
        mask_key: Option<&MaskKey>,
    ) -> Result<Vec<Finding>> {
        let aws = &self.client.aws;
        let Some(Connection::Postgres(connection)) = self.client.deployment.connections.get(&settings.connection)
        else {
            return Err(Error::internal("the trigger's connection is not Postgres"));
        };
        let state = self.load_state(pipeline).await?;
        let setup = CaptureSetup {
            settings,
            state: state.capture.as_ref(),
            slot_prefix: &aws.format_slot_prefix(state.get_slot_owner(pipeline.name())),
            mask_key,
            checked_tables: pipeline.list_checked_tables(),
        };
        setup.list_findings(&Session::open(&aws.secrets, connection, Instant::now() + QUERY_TIMEOUT).await?).await
    }
}
