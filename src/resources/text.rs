//! Turns the bytes of a manifest or a users file into text.

use anyhow::ensure;

pub const BYTE_ORDER_MARK: char = '\u{feff}';
/// Ctrl-Z, with which `copy` and some Windows editors end a file.
pub const END_OF_FILE_MARK: char = '\u{1a}';

/// Reads UTF-8, or UTF-16 with a byte order mark. The marks around a file are left out, also where files were joined.
/// An error quotes nothing, since the file may hold secrets.
pub fn decode(bytes: &[u8]) -> anyhow::Result<String> {
    let (text, encoding, malformed) = encoding_rs::UTF_8.decode(bytes);
    let line_of = |wanted| text.lines().take_while(|line| !line.contains(wanted)).count() + 1;
    ensure!(
        !text.contains('\0'),
        "line {} holds a NUL byte, as UTF-32 and UTF-16 without a byte order mark do; save the file as UTF-8",
        line_of('\0')
    );
    ensure!(
        !malformed,
        "line {} is not {} text; save the file as UTF-8",
        line_of(char::REPLACEMENT_CHARACTER),
        encoding.name()
    );
    let lines = text.trim_end_matches(END_OF_FILE_MARK).split_inclusive('\n');
    Ok(lines.map(|line| line.trim_start_matches([BYTE_ORDER_MARK, END_OF_FILE_MARK])).collect())
}

#[cfg(test)]
mod tests {
    use super::decode;

    #[test]
    fn a_file_reads_the_same_in_utf_16_and_with_the_marks_of_joined_files() {
        let saved = "\u{feff}a: é\n\u{1a}\u{feff}b: 订单\n\u{1a}";
        let [little, big] = [u16::to_le_bytes, u16::to_be_bytes].map(|to| saved.encode_utf16().flat_map(to).collect());
        for bytes in [Vec::from(saved), little, big] {
            assert_eq!(decode(&bytes).unwrap(), "a: é\nb: 订单\n");
        }
    }

    #[test]
    fn another_encoding_is_refused_with_its_line() {
        for (bytes, expected) in [
            (&b"a: 1\nb: caf\xe9\n"[..], "line 2 is not UTF-8"),
            (b"a\0:\0\n\0", "line 1 holds a NUL"),
            (b"\xff\xfe\0\0a\0\0\0", "line 1 holds a NUL"),
        ] {
            let error = decode(bytes).unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }
}
