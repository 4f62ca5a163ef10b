//! Diagnoses a `new_object` trigger.

use lakegate_config::{
    deployment::Pipeline,
    file::{Connection, NewObject},
};
use lakegate_core::{Error, Result};
use lakegate_dispatch::MarkerStore;

use super::Doctor;

impl Doctor<'_> {
    /// Records a diagnosis if `pipeline` has a `new_object` trigger whose connection works.
    pub(super) async fn record_marker_diagnosis(&mut self, pipeline: &Pipeline) {
        let is_usable = |trigger: &&NewObject| trigger.connection.iter().all(|name| !self.broken.contains(&name));
        if let Some(trigger) = pipeline.new_object().filter(is_usable) {
            let result = self.diagnose_markers(trigger).await;
            self.record_diagnosis(format!("{}: new_object", pipeline.name()), result);
        }
    }

    /// Lists the directories of the newest date and reads its marker's metadata, as a poll does.
    async fn diagnose_markers(&self, trigger: &NewObject) -> Result<Option<Error>> {
        let deployment = &self.client.deployment;
        if let Some(Connection::Gcp(gcp)) = trigger.connection.as_ref().map(|name| &deployment.connections[name])
            && gcp.secret.is_none()
        {
            let advice = super::build_unchecked_advice(
                "keyless access belongs to the `dispatch` role, so it cannot be tried from here",
            );
            return Ok(Some(advice.with_fix("try it with `lakegate poll`")));
        }
        let store = MarkerStore::open(&self.client.aws, deployment, trigger).await?;
        let mut matched = store.pattern.match_root();
        while !store.pattern.is_marker(&matched) {
            let Some(newest) = store.list_matches(&matched).await?.pop() else {
                let advice = Error::invalid(format!("nothing under {} matches `pattern`", store.format_url(&matched)));
                return Ok(Some(
                    advice.with_fix("check the path and the date's format, unless no data has arrived yet"),
                ));
            };
            matched = newest;
        }
        store.get_write_time(&matched).await.map(|_| None)
    }
}
