fn main() -> lakegate_core::Result<()> {
    lakegate_runtime::serve_invocations(lakegate_databricks_function::handle_task)
}
