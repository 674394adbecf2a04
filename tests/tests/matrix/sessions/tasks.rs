//! A worker runs the task that was called, on the argument that was given.

use ccl::{AnyTask, ErrorKind, Result, Task};
use ccl_tests::runner::{Case, Session, Setting};
use ccl_tests::{case, expect_error};
use serde_json::Value;

use super::plain;

pub fn cases() -> Vec<Case> {
    let processes = &[Session::Process, Session::Socket];
    vec![
        plain(case!(launcher nested_options_reach_a_task_and_come_back), &[2]),
        plain(case!(launcher an_unlisted_task_with_a_listed_name_is_refused), &[2])
            .sessions(processes),
    ]
}

pub static TASKS: &[&dyn AnyTask] = &[&DESCRIBE, &SCALE];

type Options = (Option<Option<u8>>, Option<Value>);

static DESCRIBE: Task<Options, (String, Options)> =
    Task::new("describe", |_, options| Ok((format!("{options:?}"), options)));
static SCALE: Task<u32, u32> = Task::new("scale", |_, x| Ok(2 * x));

fn nested_options_reach_a_task_and_come_back(setting: &Setting) -> Result<()> {
    let options = (Some(None), Some(Value::Null));
    let expected = vec![("(Some(None), Some(Null))".to_owned(), options.clone()); 2];
    assert_eq!(setting.run(setting.launch()?, &DESCRIBE, options.clone())?, expected);
    assert_eq!(setting.launch()?.session()?.call(&DESCRIBE, options)?.fetch_all()?, expected);
    Ok(())
}

fn an_unlisted_task_with_a_listed_name_is_refused(setting: &Setting) -> Result<()> {
    static UNLISTED: Task<u32, u32> = Task::new("scale", |_, x| Ok(3 * x));
    let (invalid, words) = (ErrorKind::InvalidArgument, ["another task named \"scale\"", file!()]);
    expect_error(setting.run(setting.launch()?, &UNLISTED, 1), invalid, &words);
    let session = setting.launch()?.session()?;
    expect_error(session.call(&UNLISTED, 1)?.fetch_all(), invalid, &words);
    assert_eq!(session.call(&SCALE, 1)?.fetch_all()?, [2, 2]);
    Ok(())
}
