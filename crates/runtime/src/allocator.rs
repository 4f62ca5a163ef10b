//! Batches are made and dropped by the thousand. By default glibc hands their memory back to the kernel each time,
//! and faulting it in again costs up to a third of the processor time.

/// Makes the allocator keep freed memory for reuse.
pub fn keep_freed_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    {
        let arenas = std::thread::available_parallelism().map_or(1, |cores| cores.get().div_ceil(2));
        for (setting, value) in
            [(libc::M_TRIM_THRESHOLD, 32 << 20), (libc::M_MMAP_THRESHOLD, 4 << 20), (libc::M_ARENA_MAX, arenas as i32)]
        {
            // SAFETY: it takes two integers, and locks what it changes.
            #[expect(unsafe_code)]
            unsafe {
                libc::mallopt(setting, value)
            };
        }
    }
}
