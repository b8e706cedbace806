//! Aligned columns of text.

use std::{fmt::Display, io};

use ratatui::text::Span;

use super::printable;
use crate::model::unix_millis;

/// A header and rows, in which every cell is safe to print.
pub struct Table(pub Vec<Vec<String>>);

impl Table {
    /// `header` is the columns' names, separated by spaces.
    pub fn new(header: &str) -> Self {
        Self(vec![header.split(' ').map(Into::into).collect()])
    }

    pub fn row(&mut self, cells: &[&dyn Display]) {
        self.0.push(cells.iter().map(|cell| printable(&cell.to_string()).to_string()).collect());
    }

    pub fn is_empty(&self) -> bool {
        self.0.len() == 1
    }

    pub fn widths(&self) -> Vec<usize> {
        (0..self.0[0].len()).map(|column| self.0.iter().map(|row| width(&row[column])).max().unwrap_or(0)).collect()
    }

    pub fn write(&self, out: &mut impl io::Write, indent: &str) -> io::Result<()> {
        let widths = self.widths();
        for row in &self.0 {
            let cells =
                row.iter().zip(&widths).map(|(cell, widest)| format!("{cell}{:1$}", "", widest - width(cell) + 3));
            writeln!(out, "{indent}{}", cells.collect::<String>().trim_end())?;
        }
        Ok(())
    }
}

fn width(cell: &str) -> usize {
    Span::raw(cell).width()
}

pub fn or_dash(value: Option<impl Display>) -> String {
    value.map_or_else(|| "-".into(), |value| value.to_string())
}

/// How long ago `time` was, in one unit.
pub fn age(time: Option<&k8s_openapi::apimachinery::pkg::apis::meta::v1::Time>) -> String {
    or_dash(time.map(|time| match (unix_millis() as i64 / 1000 - time.0.as_second()).max(0) {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7_200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3_600),
        seconds => format!("{}d", seconds / 86_400),
    }))
}
