//! Gives freed memory back to the kernel.

use std::time::Duration;

const TRIM_INTERVAL: Duration = Duration::from_secs(10);

/// By itself glibc shrinks its heap only from the top, so one late allocation would keep a process as
/// large as the worst burst of pods made it.
pub async fn keep_trimmed() {
    loop {
        tokio::time::sleep(TRIM_INTERVAL).await;
        #[cfg(target_env = "gnu")]
        #[expect(
            unsafe_code,
            reason = "it takes no pointer and locks the heap, and nix has no wrapper for it"
        )]
        unsafe {
            nix::libc::malloc_trim(0);
        }
    }
}
