fn main() -> lakegate_core::Result<()> {
    let deployment = lakegate_runtime::load_bundled_deployment()?;
    lakegate_runtime::serve_invocations(async |invocation, event| {
        lakegate_dispatch::handle_event(invocation, &deployment, event).await
    })
}
