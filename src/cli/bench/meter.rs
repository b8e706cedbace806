//! Counts and times one side of a run.

use std::time::{Duration, Instant};

use hdrhistogram::Histogram;
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;

pub struct Meter {
    work: &'static str,
    pub messages: u64,
    bytes: u64,
    began: Instant,
    micros: Histogram<u64>,
    bar: ProgressBar,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Figures {
    work: &'static str,
    messages: u64,
    seconds: f64,
    per_second: f64,
    megabytes_per_second: f64,
    /// To the acknowledgement when sending, and to the handler when consuming live.
    #[serde(skip_serializing_if = "Option::is_none")]
    latency_millis: Option<Latency>,
    pub repeats: u64,
}

#[derive(Serialize)]
struct Latency {
    p50: f64,
    p99: f64,
    max: f64,
}

impl Meter {
    pub fn start(work: &'static str, bar: ProgressBar) -> Self {
        let style = ProgressStyle::with_template("{msg:8} {wide_bar} {human_pos}/{human_len}");
        let bar = bar.with_style(style.expect("the template is valid")).with_message(work);
        let micros = Histogram::new(3).expect("three digits are allowed");
        Self { work, messages: 0, bytes: 0, began: Instant::now(), micros, bar }
    }

    pub fn count(&mut self, messages: u64, bytes: usize, latency: Option<Duration>) {
        if self.messages / 1024 != (self.messages + messages) / 1024 {
            self.bar.set_position(self.messages + messages);
        }
        self.messages += messages;
        self.bytes += bytes as u64;
        if let Some(latency) = latency {
            self.micros.record_n(latency.as_micros() as u64, messages).expect("the histogram grows as needed");
        }
    }

    pub fn finish(&self) -> Figures {
        self.bar.finish_and_clear();
        let seconds = self.began.elapsed().as_secs_f64();
        let [p50, p99, max] = [0.5, 0.99, 1.0].map(|quantile| self.micros.value_at_quantile(quantile) as f64 / 1e3);
        Figures {
            work: self.work,
            messages: self.messages,
            seconds,
            per_second: self.messages as f64 / seconds,
            megabytes_per_second: self.bytes as f64 / seconds / 1e6,
            latency_millis: (!self.micros.is_empty()).then_some(Latency { p50, p99, max }),
            repeats: 0,
        }
    }
}

impl std::fmt::Display for Figures {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { work, messages, seconds, per_second, megabytes_per_second, repeats, .. } = self;
        write!(
            out,
            "{work:8} {messages} messages in {seconds:.2} s: {per_second:.0}/s, {megabytes_per_second:.1} MB/s"
        )?;
        if let Some(Latency { p50, p99, max }) = &self.latency_millis {
            write!(out, "; latency p50 {p50:.2} ms, p99 {p99:.2} ms, max {max:.2} ms")?;
        }
        if *repeats > 0 {
            write!(out, "; {repeats} repeats")?;
        }
        Ok(())
    }
}
