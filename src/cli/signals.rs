//! Signals, which are the command's to handle and not the library's.

/// Resolves at Ctrl-C or a request to terminate.
pub async fn interrupted() -> std::io::Result<()> {
    let mut terminate = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::terminate())?;
    tokio::select! {
        outcome = tokio::signal::ctrl_c() => outcome,
        _ = terminate.recv() => Ok(()),
    }
}

/// Reading a mapped file past its end, after another program has cut it short, raises `SIGBUS`.
#[expect(unsafe_code, reason = "the fault is synchronous, so only a raw handler can report it")]
pub fn explain_bus_errors() {
    extern "C" fn explain(_: libc::c_int) {
        static REPORTED: std::sync::atomic::AtomicBool = std::sync::atomic::AtomicBool::new(false);
        let message = "hry: a file was truncated, or its disk failed, while it was being read; run the command again\n";
        // SAFETY: these calls are async-signal-safe, and the message is static.
        unsafe {
            // Every thread of a scan may fault, and one line is enough.
            while REPORTED.swap(true, std::sync::atomic::Ordering::Relaxed) {
                libc::pause();
            }
            libc::write(libc::STDERR_FILENO, message.as_ptr().cast(), message.len());
            libc::_exit(1);
        }
    }
    // SAFETY: the handler has the signature that `signal` expects, and never returns.
    unsafe { libc::signal(libc::SIGBUS, explain as *const () as libc::sighandler_t) };
}
