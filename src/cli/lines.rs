//! Splits the input of `orderly send` into lines as it arrives.

use anyhow::{bail, ensure};
use bytes::{Buf, BytesMut};
use encoding_rs::{Decoder, DecoderResult, UTF_8};
use tokio::io::{AsyncBufRead, AsyncBufReadExt};

use crate::{
    model::limits,
    resources::text::{BYTE_ORDER_MARK, END_OF_FILE_MARK},
};

/// Room for the largest body with JSON's escapes.
const LINE_BYTES: usize = 8 * limits::BODY_BYTES;
const REMEDY: &str = "save the input as UTF-8, or add --raw to send the bytes of each line as they are";

pub struct Lines<R> {
    input: R,
    /// `None` keeps the bytes as they are.
    decoder: Option<Decoder>,
    /// What has been decoded. It begins with the line that was returned last, which is `returned` bytes long.
    ready: BytesMut,
    returned: usize,
    rest: Rest,
}

/// What follows the bytes that are ready.
#[derive(PartialEq)]
enum Rest {
    Unread,
    Malformed,
    Nothing,
}

impl<R: AsyncBufRead + Unpin> Lines<R> {
    /// Reads UTF-8, or UTF-16 with a byte order mark, and returns UTF-8.
    pub fn text(input: R) -> Self {
        Self { decoder: Some(UTF_8.new_decoder()), ..Self::raw(input) }
    }

    /// Keeps every byte but the LF that ends a line.
    pub fn raw(input: R) -> Self {
        Self { input, decoder: None, ready: BytesMut::new(), returned: 0, rest: Rest::Unread }
    }

    /// The next line without its end. It is empty if there is nothing in it to send.
    pub async fn next(&mut self) -> anyhow::Result<Option<&[u8]>> {
        self.ready.advance(std::mem::take(&mut self.returned));
        let mut searched = 0;
        let end = loop {
            let end = memchr::memchr(b'\n', &self.ready[searched..]).map(|at| searched + at);
            searched = end.unwrap_or(self.ready.len());
            ensure!(searched < LINE_BYTES, "it is longer than {LINE_BYTES} bytes; send less in a message");
            if end.is_some() || self.rest != Rest::Unread {
                break end;
            }
            self.read().await?;
        };
        if let Some(decoder) = &self.decoder {
            // The byte after the LF counts too, since it is the LF's other half in little-endian UTF-16.
            ensure!(
                memchr::memchr(0, &self.ready[..self.ready.len().min(searched + 2)]).is_none(),
                "found a NUL byte, as in UTF-32, UTF-16 without a byte order mark, or binary data; {REMEDY}"
            );
            if end.is_none() && self.rest == Rest::Malformed {
                bail!("it is not {} text; {REMEDY}", decoder.encoding().name());
            }
        }
        if self.ready.is_empty() {
            return Ok(None);
        }
        self.returned = end.map_or(searched, |end| end + 1);
        let line = &self.ready[..searched];
        Ok(Some(if self.decoder.is_some() { content(line) } else { line }))
    }

    async fn read(&mut self) -> anyhow::Result<()> {
        let bytes = self.input.fill_buf().await?;
        let (length, is_last) = (bytes.len(), bytes.is_empty());
        if is_last {
            self.rest = Rest::Nothing;
        }
        if let Some(decoder) = &mut self.decoder {
            let room = decoder.max_utf8_buffer_length_without_replacement(length);
            let mut text = String::with_capacity(room.expect("a buffer is far smaller than the address space"));
            match decoder.decode_to_string_without_replacement(bytes, &mut text, is_last).0 {
                DecoderResult::InputEmpty => {}
                DecoderResult::Malformed(..) => self.rest = Rest::Malformed,
                DecoderResult::OutputFull => unreachable!("the text has room for the worst case"),
            }
            self.ready.extend_from_slice(text.as_bytes());
        } else {
            self.ready.extend_from_slice(bytes);
        }
        self.input.consume(length);
        Ok(())
    }
}

/// Any line may be the first or the last of a file, since files are joined with `cat` and `copy`.
fn content(line: &[u8]) -> &[u8] {
    if line.first().is_some_and(u8::is_ascii_graphic) && line.last().is_some_and(u8::is_ascii_graphic) {
        return line;
    }
    let line = str::from_utf8(line).expect("the decoder writes UTF-8");
    let line = line.trim_start_matches([BYTE_ORDER_MARK, END_OF_FILE_MARK]).trim_end_matches(['\r', END_OF_FILE_MARK]);
    if line.trim().is_empty() { b"" } else { line.as_bytes() }
}

/// Refuses a line of text that looks like several lines run together.
pub fn check_single(line: &[u8]) -> anyhow::Result<()> {
    ensure!(
        memchr::memchr(b'\r', line).is_none(),
        "it holds a CR without an LF; end each line with LF or CRLF, or add --raw if the CR is part of the body"
    );
    ensure!(
        line.is_ascii() || !str::from_utf8(line)?.contains(BYTE_ORDER_MARK),
        "it holds a byte order mark, as when a file without a last line end is joined to another; \
         end that file's last line, or add --raw if the mark is part of the body"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use tokio::io::BufReader;

    use super::*;

    fn utf16(text: &str, to_bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
        text.encode_utf16().flat_map(to_bytes).collect()
    }

    fn utf32(text: &str, to_bytes: fn(u32) -> [u8; 4]) -> Vec<u8> {
        text.chars().map(u32::from).flat_map(to_bytes).collect()
    }

    /// The lines that are not empty, and the error that ended them.
    async fn read(input: &[u8], piece_bytes: usize) -> (Vec<String>, String) {
        let (mut lines, mut found) = (Lines::text(BufReader::with_capacity(piece_bytes, input)), Vec::new());
        loop {
            match lines.next().await {
                Ok(Some(line)) => found.extend(String::from_utf8(line.into()).ok().filter(|line| !line.is_empty())),
                Ok(None) => return (found, String::new()),
                Err(error) => return (found, error.to_string()),
            }
        }
    }

    #[tokio::test]
    async fn lines_read_the_same_however_they_were_saved_and_in_whatever_pieces_they_arrive() {
        for text in [
            "\u{feff}上 é \n 😀\n",
            "\u{feff}上 é \r\n\r\n \t\r\n 😀",
            "\u{feff}上 é \r\r\n 😀\r\n\u{1a}",
            "\u{feff}上 é \r\n\u{1a}\u{feff}\u{feff} 😀\u{1a}",
        ] {
            let unmarked = text.trim_start_matches(BYTE_ORDER_MARK).into();
            for input in [unmarked, text.into(), utf16(text, u16::to_le_bytes), utf16(text, u16::to_be_bytes)] {
                for piece_bytes in [1, 2, 3, 1024] {
                    let (lines, error) = read(&input, piece_bytes).await;
                    assert_eq!((lines.join("|").as_str(), error.as_str()), ("上 é | 😀", ""), "{input:x?}");
                }
            }
        }
    }

    #[tokio::test]
    async fn an_unmarked_or_unsupported_encoding_gives_no_line() {
        for input in [
            utf16("one\r\ntwo\r\n", u16::to_le_bytes),
            utf16("one\r\ntwo\r\n", u16::to_be_bytes),
            utf16("你好\n", u16::to_le_bytes),
            utf32("\u{feff}one\n", u32::to_le_bytes),
            utf32("\u{feff}one\n", u32::to_be_bytes),
            utf32("one\n", u32::to_le_bytes),
        ] {
            let (lines, error) = read(&input, 1024).await;
            assert!(lines.is_empty() && error.contains("UTF-32, UTF-16 without"), "{input:x?}: {lines:?} {error}");
        }
    }

    #[tokio::test]
    async fn reading_stops_at_the_line_that_is_not_text() {
        let marked = utf16("\u{feff}one\ntwo", u16::to_le_bytes);
        for (input, cause) in [
            (&b"one\ncaf\xe9\nthree\n"[..], "not UTF-8"),
            (&[b"one\n", &marked[..]].concat(), "not UTF-8"),
            (&marked[..marked.len() - 1], "not UTF-16LE"),
        ] {
            let (lines, error) = read(input, 1024).await;
            assert!(lines == ["one"] && error.contains(cause), "{input:x?}: {lines:?} {error}");
        }
    }
}
