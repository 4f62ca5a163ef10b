//! The stream under a session, above any TLS. It makes COPY cheap to receive, and stops a row too large to hold.
//!
//! The server sends a message for each row, and handling those one by one costs more than decoding them. So a run of
//! CopyData messages is passed on as one, by widening the first one's length to cover the rest.

use std::{
    io,
    ops::Range,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
    time::Duration,
};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// A row is copied several times before it is written; one this large still fits a 256 MB function.
pub const ROW_LIMIT: usize = 32 << 20;
/// A message's tag and length. In a COPY chunk, one stands between each row and the next.
pub const HEADER_BYTES: usize = 5;
const COPY_DATA: u8 = b'd';
const SMALL_BUFFER_BYTES: usize = 16 << 10;
const BUFFER_BYTES: usize = 256 << 10;
/// Less than this is a round trip, not a stream, and is never made to wait.
const STREAM_AFTER_BYTES: usize = 1 << 20;

/// A stream that merges consecutive COPY messages into one.
pub struct CopyCoalescingStream<S> {
    pub stream: S,
    buffer: Vec<u8>,
    /// Read and not yet passed on.
    unsent: Range<usize>,
    /// How many bytes can be passed on before the next header.
    cleared: usize,
    streamed: usize,
    is_drained: bool,
    met_large_row: Arc<AtomicBool>,
}

impl<S: AsyncRead + Unpin> CopyCoalescingStream<S> {
    /// Wraps `stream`.
    pub fn new(stream: S, met_large_row: Arc<AtomicBool>) -> Self {
        Self {
            stream,
            buffer: vec![0; SMALL_BUFFER_BYTES],
            unsent: 0..0,
            cleared: 0,
            streamed: 0,
            is_drained: false,
            met_large_row,
        }
    }

    /// Reads all that has arrived and fits. Returns 0 at the end of the stream.
    fn poll_fill(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<usize>> {
        self.buffer.copy_within(self.unsent.clone(), 0);
        self.unsent = 0..self.unsent.len();
        if self.streamed > STREAM_AFTER_BYTES {
            self.buffer.resize(BUFFER_BYTES, 0);
            // The server sends 8 kB at a time, and each wakes an event loop even during an async sleep.
            // Blocking for a moment lets them pile up instead.
            if std::mem::take(&mut self.is_drained) {
                std::thread::sleep(Duration::from_millis(1));
            }
        }
        let mut space = ReadBuf::new(&mut self.buffer[self.unsent.end..]);
        while space.remaining() > 0 {
            let before = space.filled().len();
            match Pin::new(&mut self.stream).poll_read(cx, &mut space) {
                Poll::Ready(Ok(())) if space.filled().len() > before => {}
                Poll::Pending if before == 0 => return Poll::Pending,
                Poll::Ready(Err(error)) if before == 0 => return Poll::Ready(Err(error)),
                // What came before a failure is passed on first: it may be the server's reason.
                _ => break,
            }
        }
        let read = space.filled().len();
        self.is_drained = space.remaining() > 0;
        self.unsent.end += read;
        self.streamed += read;
        Poll::Ready(Ok(read))
    }

    /// Clears the message whose header is next, with any whole CopyData messages that follow one.
    fn clear_next(&mut self) -> io::Result<()> {
        let bytes = &mut self.buffer[self.unsent.clone()];
        let header = |bytes: &[u8], at: usize| {
            let [tag, length @ ..] = *bytes.get(at..)?.first_chunk::<HEADER_BYTES>()?;
            Some((tag, (u32::from_be_bytes(length) as usize).max(4) + 1))
        };
        let Some((tag, mut length)) = header(bytes, 0) else { return Ok(()) };
        if tag == COPY_DATA {
            if length > ROW_LIMIT {
                self.met_large_row.store(true, Relaxed);
                return Err(io::Error::other("a row is too large"));
            }
            while let Some((COPY_DATA, next)) = header(bytes, length).filter(|(_, next)| length + next <= bytes.len()) {
                length += next;
            }
            bytes[1..HEADER_BYTES].copy_from_slice(&(length as u32 - 1).to_be_bytes());
        }
        self.cleared = length;
        Ok(())
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for CopyCoalescingStream<S> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, out: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        loop {
            if self.cleared == 0 {
                self.clear_next()?;
            }
            let count = self.cleared.min(self.unsent.len()).min(out.remaining());
            if count > 0 || out.remaining() == 0 {
                out.put_slice(&self.buffer[self.unsent.start..][..count]);
                self.unsent.start += count;
                self.cleared -= count;
                return Poll::Ready(Ok(()));
            }
            if ready!(self.poll_fill(cx))? == 0 {
                return Poll::Ready(Ok(()));
            }
        }
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for CopyCoalescingStream<S> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.streamed = 0;
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    /// However the bytes are cut up on their way, splitting the merged messages again gives what was sent.
    #[tokio::test]
    async fn merging_changes_nothing_but_lengths() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..100 {
            // Each body starts with its own length, as a row can be measured by its fields.
            let mut message = |_| {
                let length = random.u8(1..);
                [
                    &[if random.u8(..8) == 0 { b'N' } else { COPY_DATA }][..],
                    &(u32::from(length) + 4).to_be_bytes(),
                    &vec![length; length.into()],
                ]
                .concat()
            };
            let sent: Vec<u8> = (0..200).flat_map(&mut message).collect();
            let (mut server, client) = tokio::io::duplex(random.usize(1..3000));
            let (mut socket, mut got) = (CopyCoalescingStream::new(client, Arc::default()), Vec::new());
            let send = async { server.write_all(&sent).await.and(server.shutdown().await) };
            tokio::try_join!(send, socket.read_to_end(&mut got)).unwrap();

            let (mut at, mut merged_end) = (0, 0);
            while at < got.len() {
                let own = u32::from(got[at + HEADER_BYTES]) + 4;
                if at == merged_end {
                    merged_end = at + 1 + u32::from_be_bytes(got[at + 1..][..4].try_into().unwrap()) as usize;
                    got[at + 1..][..4].copy_from_slice(&own.to_be_bytes());
                } else {
                    assert_eq!(got[at], COPY_DATA);
                }
                at += 1 + own as usize;
                assert!(at <= merged_end);
            }
            assert_eq!(got, sent);
        }
    }
}
