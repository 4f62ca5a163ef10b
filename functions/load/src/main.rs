fn main() -> lakegate_core::Result<()> {
    lakegate_runtime::serve_invocations(lakegate_load::handle_task)
}
