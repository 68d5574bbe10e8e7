//! What must hold for any file that the readers of `gpu-trace` accept.

use gpu_trace::Explanation;

pub fn check(file: &[u8]) {
    for trace in gpu_trace::read(file).unwrap_or_default() {
        let Ok(explanation) = Explanation::new(&trace) else { continue };
        let held: u64 = explanation.lines.iter().map(|line| line.at_peak_bytes).sum();
        assert_eq!(held, explanation.peak_live_bytes);
        assert!(explanation.smallest_device_bytes.is_none_or(|device| device >= held));
        assert!(!explanation.to_string().contains(|c: char| c.is_control() && c != '\n'));
        assert_eq!(explanation.to_html("title").unwrap().matches("<script").count(), 1);
    }
}
