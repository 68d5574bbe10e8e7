//! What the stand-in vendor libraries share.
