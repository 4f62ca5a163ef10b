fn main() -> lakegate_core::Result<()> {
    // SAFETY: no thread has been started yet.
    #[expect(unsafe_code)]
    unsafe {
        lakegate_file_check::configure_polars()
    };
    lakegate_runtime::serve_invocations(lakegate_check::handle_task)
}
