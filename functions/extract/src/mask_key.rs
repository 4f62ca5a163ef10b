//! The key of a `new_rows` trigger's `hash` masks. Every invocation compares it, so no batch mixes two keys.

use lakegate_config::file::NewRows;
use lakegate_core::Result;
use lakegate_postgres::{MaskKey, detect_key_change};
use lakegate_runtime::{StepContext, records};

/// Reads `mask_secret`, if a mask needs it. Another key than that of earlier rows stops the pipeline.
pub async fn load_verified_key(context: &StepContext<'_>, config: &NewRows) -> Result<Option<MaskKey>> {
    let name = config.get_mask_secret();
    let Some((name, key)) = name.zip(MaskKey::load(&context.aws.secrets, name).await?) else { return Ok(None) };
    let key_id = key.compute_id();
    let change = records::update_state(context.aws, &context.entered.id.pipeline, |state| {
        state.masks = Some(state.get_masks());
        state.masks.get_or_insert_default().key_id.get_or_insert_with(|| key_id.clone());
        Ok(detect_key_change(state, name, &key_id))
    });
    match change.await? {
        Some(change) => Err(crate::record_source_change(context, change).await),
        None => Ok(Some(key)),
    }
}
