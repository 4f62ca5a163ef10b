fn main() -> lakegate_core::Result<()> {
    lakegate_runtime::serve_invocations(lakegate_query::handle_task)
}
