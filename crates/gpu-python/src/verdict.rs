//! The classifier.

use std::error::Error;

use gpu_headroom::Failure;
use pyo3::prelude::*;

/// What kind of failure it was, on what grounds, and what to do about it.
#[pyclass(frozen, eq, module = "gpu_headroom")]
#[derive(PartialEq)]
pub(crate) struct Verdict(pub(crate) gpu_headroom::Verdict);

#[pymethods]
impl Verdict {
    /// One of `device_oom`, `host_oom`, `suspected_oom`, `too_large`, `device_lost`,
    /// `unsupported` and `other`.
    #[getter]
    fn class_(&self) -> &'static str {
        self.0.class.name()
    }

    /// Whether trying again with a smaller batch can succeed.
    #[getter]
    fn smaller_batch_can_help(&self) -> bool {
        self.0.smaller_batch_can_help()
    }

    /// The name of the rule that decided.
    #[getter]
    fn rule(&self) -> &str {
        &self.0.rule
    }

    /// The line that the rule matched.
    #[getter]
    fn evidence(&self) -> &str {
        &self.0.evidence
    }

    /// The stack that failed, where the evidence shows it.
    #[getter]
    fn vendor(&self) -> Option<&str> {
        self.0.vendor.as_deref()
    }

    /// The size of the failed request, where it is stated.
    #[getter]
    fn requested_bytes(&self) -> Option<u64> {
        self.0.requested_bytes
    }

    /// What the sizes in the message show, such as `never_fits` or `fragmented`.
    #[getter]
    fn diagnosis(&self) -> Option<&'static str> {
        self.0.diagnosis.map(|diagnosis| diagnosis.name())
    }

    /// What to do about it.
    #[getter]
    fn advice(&self) -> &str {
        &self.0.advice
    }

    /// The same verdict, no longer taken for proof.
    fn _suspected(&self) -> Self {
        let mut verdict = self.0.clone();
        verdict.class = gpu_headroom::Class::SuspectedOom;
        Self(verdict)
    }

    fn __repr__(&self) -> String {
        format!("<Verdict {} by {}: {:?}>", self.0.class, self.0.rule, self.0.evidence)
    }
}

/// Builds the rules now, since memory will be full when they are needed.
#[pyfunction]
pub(crate) fn prepare_classifier(py: Python<'_>) {
    py.detach(|| gpu_headroom::classifier().compile());
}

/// The verdict on an error whose causes and self read as `message`, and on a `log`.
#[pyfunction]
pub(crate) fn classify(py: Python<'_>, message: Option<&str>, log: &[u8]) -> Verdict {
    py.detach(|| {
        let error = message.map(Box::<dyn Error>::from);
        let mut failure = Failure::default().with_stderr(log);
        failure.error = error.as_deref();
        Verdict(gpu_headroom::classifier().verdict(&failure))
    })
}
