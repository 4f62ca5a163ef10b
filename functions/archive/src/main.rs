fn main() -> lakegate_model::Result<()> {
    lakegate_runtime::serve_invocations(lakegate_archive::handle_task)
}
