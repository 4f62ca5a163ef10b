//! The rows of a binary COPY, one at a time.

use std::pin::Pin;

use bytes::{Buf, Bytes};
use futures::StreamExt;
use lakegate_core::{Error, ErrorKind, Result};
use tokio_postgres::CopyOutStream;

use super::{column::read_next_value, rows::SIGNATURE};
use crate::{HEADER_BYTES, ROW_LIMIT, Session};

/// Converts the error of a COPY.
type ErrorConverter = fn(&Session, tokio_postgres::Error) -> Error;

/// An open binary COPY.
pub struct RowStream<'a> {
    session: &'a Session,
    convert_error: ErrorConverter,
    chunks: Pin<Box<CopyOutStream>>,
    /// Whole rows, with a message header between each and the next.
    chunk: Bytes,
    taken_bytes: usize,
    has_ended: bool,
}

/// The values of one row; `None` is NULL.
pub struct RowValues<'a>(&'a [u8]);

impl<'a> Iterator for RowValues<'a> {
    type Item = Option<&'a [u8]>;

    fn next(&mut self) -> Option<Self::Item> {
        read_next_value(&mut self.0)
    }
}

impl<'a> RowStream<'a> {
    /// Starts `statement`.
    pub async fn open(session: &'a Session, statement: &str, convert_error: ErrorConverter) -> Result<Self> {
        let chunks = session.client.copy_out(statement).await.map_err(|error| convert_error(session, error))?;
        Ok(Self {
            session,
            convert_error,
            chunks: Box::pin(chunks),
            chunk: Bytes::new(),
            taken_bytes: 0,
            has_ended: false,
        })
    }

    /// Waits until [`Self::take_row`] has a row, and returns false if the COPY has ended instead.
    pub async fn wait_for_row(&mut self) -> Result<bool> {
        loop {
            match self.chunk.get(self.taken_bytes..).and_then(<[u8]>::first_chunk) {
                Some([0xff, 0xff]) => self.has_ended = true,
                Some(_) => return Ok(true),
                None => {}
            }
            (self.chunk, self.taken_bytes) = match self.chunks.next().await {
                Some(Ok(chunk)) => (chunk, 0),
                Some(Err(_)) if self.session.has_oversized_row() => {
                    let message = format!("a row is larger than the limit of {} MB", ROW_LIMIT >> 20);
                    return Err(ErrorKind::ValueOutOfRange
                        .with_message(message)
                        .with_fix("shrink the row, or leave its large column out with `exclude`"));
                }
                Some(Err(error)) => return Err((self.convert_error)(self.session, error)),
                None if self.has_ended => return Ok(false),
                None => return Err(Error::unavailable("the COPY ended early")),
            };
            if self.chunk.starts_with(SIGNATURE) {
                self.chunk.advance(SIGNATURE.len());
            }
        }
    }

    /// The next row, if it has arrived.
    pub fn take_row(&mut self) -> Result<Option<RowValues<'_>>> {
        let Some((count, row)) = self.chunk.get(self.taken_bytes..).and_then(<[u8]>::split_first_chunk) else {
            return Ok(None);
        };
        let Ok(count) = usize::try_from(i16::from_be_bytes(*count)) else { return Ok(None) };
        let mut rest = RowValues(row);
        if rest.by_ref().take(count).count() < count {
            return Err(Error::internal("a row of the COPY is incomplete"));
        }
        let length = row.len() - rest.0.len();
        self.taken_bytes += 2 + length + HEADER_BYTES;
        Ok(Some(RowValues(&row[..length])))
    }
}
