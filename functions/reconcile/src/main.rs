fn main() -> lakegate_core::Result<()> {
    lakegate_runtime::serve_invocations(lakegate_reconcile::handle_task)
}
